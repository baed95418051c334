"""All-gathering a unit's weights, as FP8 values where only FP8 matmuls will read them.

Scales are powers of two, so `values / scale` is exact in the weight's dtype, and the layer casts it back to
the very FP8 values that it would have made from the high-precision weight.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from fp8lightning.distributed.collective_order import CollectiveOrder, Task
from fp8lightning.distributed.reduction import FP8, all_gather
from fp8lightning.distributed.scaling import amaxes
from fp8lightning.distributed.units import Unit
from fp8lightning.ops.fp8 import quantize, scale_for
from fp8lightning.optim.shards import local


class WeightScales(dict[Tensor, Tensor]):
    """The scale of each weight that is all-gathered in FP8. Empty while out of date, so that none is."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._group = group
        self.ready: torch.cuda.Event | None = None

    @torch.no_grad()
    def measure(self, matrices: list[list[Tensor]]) -> None:
        """Take all the scales from the shards, in one collective."""
        weights = [weight for matrix in matrices for weight in matrix]
        if weights:
            largest = amaxes([local(weight) for weight in weights])
            dist.all_reduce(largest, dist.ReduceOp.MAX, group=self._group)
            joined = torch.stack([part.max() for part in largest.split([len(m) for m in matrices])])
            for matrix, scale in zip(matrices, scale_for(joined, FP8).unbind(), strict=True):
                self.update(dict.fromkeys(matrix, scale))


class WeightAllGather:
    """FSDP2's all-gather for one unit (the `AllGather` interface of `set_custom_all_gather`)."""

    def __init__(
        self, unit: Unit, index: int, group: dist.ProcessGroup, scales: WeightScales, order: CollectiveOrder
    ) -> None:
        self._unit, self._index, self._group = unit, index, group
        self._scales, self._order = scales, order

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        in_backward = torch._C._current_graph_task_id() != -1
        self._order.await_turn(
            Task.BACKWARD_ALL_GATHER if in_backward else Task.FORWARD_ALL_GATHER, self._index
        )
        self.run(output_tensor)

    @torch.no_grad()
    def run(self, output: Tensor | None = None) -> None:
        """Fill FSDP2's `output` with every rank's padded shards. Without one, only send this rank's."""
        if self._scales.ready is not None:
            self._scales.ready.wait()  # this is FSDP2's stream, which may not have seen the optimizer's work
        shards = self._unit.padded_shards()
        scales = [self._scales.get(param) for param in self._unit.shards]
        parts = [s if k is None else quantize(s, k, FP8) for s, k in zip(shards, scales, strict=True)]
        any_fp8 = any(scale is not None for scale in scales)
        if any_fp8 or len({part.dtype for part in parts}) > 1:
            parts = [part.view(torch.uint8) for part in parts]
        sent = torch.cat(parts)
        if output is not None and not any_fp8:
            all_gather(output, sent, self._group)
            return
        received = sent.new_empty(self._group.size(), len(sent))
        all_gather(received, sent, self._group)
        if output is not None:
            _unpack(received.split([len(part) for part in parts], 1), shards, scales, output)


def _unpack(
    received: Sequence[Tensor], shards: list[Tensor], scales: list[Tensor | None], output: Tensor
) -> None:
    rows = output.view(len(received[0]), -1).view(torch.uint8)  # (ranks, bytes)
    ends = pairwise([0, *accumulate(shard.nbytes for shard in shards)])
    for part, shard, scale, (start, stop) in zip(received, shards, scales, ends, strict=True):
        target = rows[:, start:stop]
        if scale is None:
            target.copy_(part)
        elif output.dtype == shard.dtype == torch.bfloat16 or output.dtype == shard.dtype == torch.float32:
            target.view(shard.dtype).copy_(part.view(FP8)).div_(scale)
        else:  # fp16 cannot hold the scale, and a unit of several dtypes is not aligned
            target.copy_(part.view(FP8).float().div_(scale).to(shard.dtype).view(torch.uint8))
