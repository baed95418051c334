"""Gradients under FSDP2: taken from the unsharded weights before FSDP2 sees them, and reduce-scattered.

FSDP2's own reduction ties the accumulator's dtype to the communication dtype or the weight's, bypasses a
custom reduction between replicas, and adds one parameter's gradient to another's when ranks use different
ones.
"""

from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.collective_order import Task
from fp8lightning.distributed.gradients import Gradients, set_grad
from fp8lightning.distributed.reduction import Reducer
from fp8lightning.distributed.sharding import Sharding
from fp8lightning.optim.shards import local


class ShardedGradients(Gradients):
    """Stage 1 sums full gradients and scatters them once a step. Stages 2 and 3 scatter every micro-batch.

    Replicas are averaged once a step in all stages. A reduction only ever adds to the shards, so it is right
    whenever it runs; it is started as soon as backward leaves a block.
    """

    def __init__(
        self, sharding: Sharding, totals: Accumulator, reduce_dtype: torch.dtype, manual: bool
    ) -> None:
        super().__init__([shard for part in sharding.parts for shard in part.shards], totals)
        self._sharding, self._order, self._manual = sharding, sharding.order, manual
        self._shards = [part.shards for part in sharding.parts]
        self._scalars = len(sharding.units)  # the index of that part
        self._in_group = Reducer(reduce_dtype, sharding.shard_group)
        self._everywhere = Reducer(reduce_dtype, dist.group.WORLD)  # type: ignore[arg-type]
        self._across = (
            Reducer(reduce_dtype, sharding.mesh.get_group("replicate")) if sharding.replicas > 1 else None
        )
        self._full_totals = Accumulator(totals.dtype, totals.device, totals.offload)  # stage 1, scalars
        self._fresh: dict[Tensor, Tensor] = {}  # stages 2 and 3: full gradients not yet scattered
        self._unaveraged: set[Tensor] = set()  # scattered, but not yet averaged over replicas
        self._awaited: list[set[Tensor]] = []
        self._aliased: list[tuple[Tensor, Tensor]] = []
        self._block = 0
        self._sync = True
        self._order.helpers[Task.REDUCE] = self._reduce

    def begin(self, sync: bool) -> None:
        super().begin(sync)
        self._sync, self._block = sync, 0
        self._awaited = [{shard for shard in shards if shard.requires_grad} for shards in self._shards]
        for index, part in enumerate(self._sharding.parts):
            for shard, full in part.pairs():
                self._watch(full, partial(self._take_full, index, shard))

    def end(self) -> None:
        for index in reversed(range(len(self._shards))):
            self._request(index)
        self._order.settle()
        super().end()

    def sums(self) -> list[Tensor]:
        return [*super().sums(), *(total.values for total in self._full_totals.values())]

    def flush(self) -> None:
        if not self._sync:
            self.reclaim()
            self._sync = True
            self.end()

    def publish(self) -> None:
        """Under manual optimization the user may clip or zero gradients through full weights, too."""
        for shard in self._full_totals if self._manual else ():
            if shard not in self.totals:  # something for `zero_grad` to remove
                self.totals.add(shard, torch.zeros_like(local(shard)))
        super().publish()
        if self._manual:
            pairs = [pair for part in self._sharding.parts for pair in part.pairs()]
            self._aliased = [(shard, full) for shard, full in pairs if shard.grad is not None]
            for shard, full in self._aliased:
                set_grad(full, shard.grad)

    def reclaim(self) -> None:
        for shard, full in self._aliased:
            if shard.grad is None or full.grad is None:
                shard.grad = None
                self._full_totals.pop(shard, None)
                self._unaveraged.discard(shard)
            set_grad(full, None)
        self._aliased = []
        super().reclaim()

    def close(self) -> None:
        self.reclaim()
        super().close()
        del self._order.helpers[Task.REDUCE]

    def _manages(self, param: Tensor) -> bool:
        return param.is_floating_point()

    def _take(self, shard: Tensor) -> None:
        """A loss that was computed from the shards themselves, such as a penalty on `self.parameters()`."""
        gradient, shard.grad = shard.grad, None
        if isinstance(gradient, DTensor) and isinstance(shard, DTensor):
            self._side.join()
            self.totals.add(shard, local(gradient.redistribute(placements=shard.placements)))

    def _take_full(self, index: int, shard: Tensor, full: Tensor) -> None:
        gradient, full.grad = full.grad, None
        if gradient is None:
            return
        is_block = 0 < index < self._scalars
        if is_block and self._block not in (0, index):  # backward has left a block with unused parameters
            self._request(self._block)
        if self._sharding.stage == 1 or index == self._scalars:
            self._add(shard, gradient, self._full_totals)
        else:
            self._fresh[shard] = self._fresh[shard] + gradient if shard in self._fresh else gradient
        self._awaited[index].discard(shard)
        if is_block:
            self._block = index
            if not self._awaited[index]:
                self._request(index)

    def _has_full(self, shard: Tensor) -> bool:
        return shard in self._fresh or (self._sync and shard in self._full_totals)

    def _request(self, index: int) -> None:
        if any(self._has_full(s) or (self._sync and s in self._unaveraged) for s in self._shards[index]):
            self._order.await_turn(Task.REDUCE, index)
            self._reduce(index)

    @torch.no_grad()
    def _reduce(self, index: int) -> None:
        """All ranks run this together, and send zeros for a gradient that only others have."""
        shards = self._shards[index]
        used = self._order.on_any_rank([self._has_full(shard) for shard in shards])
        sent = [shard for shard, is_used in zip(shards, used, strict=True) if is_used]
        gradients = [self._pop_full(shard) for shard in sent]
        with self._side.reading(gradients):
            if sent and index == self._scalars:
                gradients = [full.to(torch.promote_types(full.dtype, torch.float32)) for full in gradients]
                self._everywhere.average_(gradients)
            elif sent:
                gradients = self._in_group.scatter_mean(gradients)
                self._unaveraged.update(sent if self._across else ())
            for shard, mean in zip(sent, gradients, strict=True):
                self.totals.add(shard, mean)
            if self._sync:
                self._average_replicas([shard for shard in shards if shard in self._unaveraged])

    def _pop_full(self, shard: Tensor) -> Tensor:
        if shard in self._fresh:
            return self._fresh.pop(shard)
        if shard not in self._full_totals:
            return torch.zeros(shard.shape, dtype=shard.dtype, device=self.totals.device)
        if self.totals.offload:
            self._side.join()  # the sum was written there
        return self._full_totals.pop(shard).read(self.totals.device)

    def _average_replicas(self, shards: list[Tensor]) -> None:
        if shards and self._across:
            self._unaveraged.difference_update(shards)
            with ExitStack() as edits:
                self._across.average_([edits.enter_context(self.totals[s].editing()) for s in shards])
