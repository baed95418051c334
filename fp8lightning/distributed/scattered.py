"""Gradients under FSDP2: taken from the whole weights before FSDP2 sees them, and averaged into shards.

FSDP2's own reduction ties the accumulator's dtype to the wire's or the weight's, bypasses a custom wire
between replicas, and adds one parameter's gradient to another's when ranks use different ones.
"""

from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.agreement import Task
from fp8lightning.distributed.gradients import Gradients, set_grad
from fp8lightning.distributed.sharding import Sharding
from fp8lightning.distributed.wire import Wire
from fp8lightning.optim.shards import local


class ScatteredGradients(Gradients):
    """Stage 1 sums whole gradients and scatters them once a step. Stages 2 and 3 scatter every micro-batch.

    Replicas are averaged once a step in all stages. A reduction only ever adds to the shards, so it is right
    whenever it runs; it is started as soon as backward leaves a block.
    """

    def __init__(
        self, sharding: Sharding, totals: Accumulator, reduce_dtype: torch.dtype, manual: bool
    ) -> None:
        super().__init__([shard for part in sharding.parts for shard in part.shards], totals)
        self._sharding, self._agreement, self._manual = sharding, sharding.agreement, manual
        self._shards = [part.shards for part in sharding.parts]
        self._scalars = len(sharding.units)  # the index of that part
        self._in_group = Wire(reduce_dtype, sharding.shard_group)
        self._everywhere = Wire(reduce_dtype, dist.group.WORLD)  # type: ignore[arg-type]
        self._across = (
            Wire(reduce_dtype, sharding.mesh.get_group("replicate")) if sharding.replicas > 1 else None
        )
        self._whole_totals = Accumulator(totals.dtype, totals.device, totals.offload)  # stage 1, scalars
        self._fresh: dict[Tensor, Tensor] = {}  # stages 2 and 3: whole gradients not yet scattered
        self._unaveraged: set[Tensor] = set()  # scattered, but not yet averaged over replicas
        self._awaited: list[set[Tensor]] = []
        self._mirrored: list[tuple[Tensor, Tensor]] = []
        self._block = 0
        self._sync = True
        self._agreement.helpers[Task.REDUCE] = self._reduce

    def begin(self, sync: bool) -> None:
        super().begin(sync)
        self._sync, self._block = sync, 0
        self._awaited = [{shard for shard in shards if shard.requires_grad} for shards in self._shards]
        for index, part in enumerate(self._sharding.parts):
            for shard, whole in part.pairs():
                self._watch(whole, partial(self._take_whole, index, shard))

    def end(self) -> None:
        for index in reversed(range(len(self._shards))):
            self._request(index)
        self._agreement.settle()
        super().end()

    def sums(self) -> list[Tensor]:
        return [*super().sums(), *(total.values for total in self._whole_totals.values())]

    def flush(self) -> None:
        if not self._sync:
            self.reclaim()
            self._sync = True
            self.end()

    def publish(self) -> None:
        """Under manual optimization the user may clip or zero gradients through whole weights, too."""
        for shard in self._whole_totals if self._manual else ():
            if shard not in self.totals:  # something for `zero_grad` to remove
                self.totals.add(shard, torch.zeros_like(local(shard)))
        super().publish()
        if self._manual:
            pairs = [pair for part in self._sharding.parts for pair in part.pairs()]
            self._mirrored = [(shard, whole) for shard, whole in pairs if shard.grad is not None]
            for shard, whole in self._mirrored:
                set_grad(whole, shard.grad)

    def reclaim(self) -> None:
        for shard, whole in self._mirrored:
            if shard.grad is None or whole.grad is None:
                shard.grad = None
                self._whole_totals.pop(shard, None)
                self._unaveraged.discard(shard)
            set_grad(whole, None)
        self._mirrored = []
        super().reclaim()

    def close(self) -> None:
        self.reclaim()
        super().close()
        del self._agreement.helpers[Task.REDUCE]

    def _manages(self, param: Tensor) -> bool:
        return param.is_floating_point()

    def _take(self, shard: Tensor) -> None:
        """A loss that was computed from the shards themselves, such as a penalty on `self.parameters()`."""
        gradient, shard.grad = shard.grad, None
        if isinstance(gradient, DTensor) and isinstance(shard, DTensor):
            self._side.join()
            self.totals.add(shard, local(gradient.redistribute(placements=shard.placements)))

    def _take_whole(self, index: int, shard: Tensor, whole: Tensor) -> None:
        gradient, whole.grad = whole.grad, None
        if gradient is None:
            return
        is_block = 0 < index < self._scalars
        if is_block and self._block not in (0, index):  # backward has left a block with unused parameters
            self._request(self._block)
        if self._sharding.stage == 1 or index == self._scalars:
            self._add(shard, gradient, self._whole_totals)
        else:
            self._fresh[shard] = self._fresh[shard] + gradient if shard in self._fresh else gradient
        self._awaited[index].discard(shard)
        if is_block:
            self._block = index
            if not self._awaited[index]:
                self._request(index)

    def _has_whole(self, shard: Tensor) -> bool:
        return shard in self._fresh or (self._sync and shard in self._whole_totals)

    def _request(self, index: int) -> None:
        if any(self._has_whole(s) or (self._sync and s in self._unaveraged) for s in self._shards[index]):
            self._agreement.await_turn(Task.REDUCE, index)
            self._reduce(index)

    @torch.no_grad()
    def _reduce(self, index: int) -> None:
        """All ranks run this together, and send zeros for a gradient that only others have."""
        shards = self._shards[index]
        used = self._agreement.on_any_rank([self._has_whole(shard) for shard in shards])
        sent = [shard for shard, is_used in zip(shards, used, strict=True) if is_used]
        wholes = [self._pop_whole(shard) for shard in sent]
        with self._side.reading(wholes):
            if sent and index == self._scalars:
                wholes = [whole.to(torch.promote_types(whole.dtype, torch.float32)) for whole in wholes]
                self._everywhere.average_(wholes)
            elif sent:
                wholes = self._in_group.scatter_mean(wholes)
                self._unaveraged.update(sent if self._across else ())
            for shard, mean in zip(sent, wholes, strict=True):
                self.totals.add(shard, mean)
            if self._sync:
                self._average_replicas([shard for shard in shards if shard in self._unaveraged])

    def _pop_whole(self, shard: Tensor) -> Tensor:
        if shard in self._fresh:
            return self._fresh.pop(shard)
        if shard not in self._whole_totals:
            return torch.zeros(shard.shape, dtype=shard.dtype, device=self.totals.device)
        if self.totals.offload:
            self._side.join()  # the sum was written there
        return self._whole_totals.pop(shard).read(self.totals.device)

    def _average_replicas(self, shards: list[Tensor]) -> None:
        if shards and self._across:
            self._unaveraged.difference_update(shards)
            with ExitStack() as edits:
                self._across.average_([edits.enter_context(self.totals[s].editing()) for s in shards])
