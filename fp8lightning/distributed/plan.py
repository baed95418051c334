"""The bytes that each rank keeps and sends, from a model's shapes. docs/planning.md states the formulas."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fp8lightning.backends.blocks import find_blocks
from fp8lightning.distributed.exactness import exact_matrices
from fp8lightning.distributed.wire import FP8, FP8_BLOCK
from fp8lightning.layers.weights import fp8_matrices
from fp8lightning.optim.shards import rows_per_rank
from fp8lightning.optim.state import state_layout


@dataclass(frozen=True)
class Run:
    """The strategy's and the Trainer's options. Stage 0 is DDP. The optimizer is FP8Adam."""

    ranks: int = 1
    stage: int = 3
    replicas: int = 1
    micro_batches: int = 1
    accumulate_dtype: torch.dtype = torch.float32
    reduce_dtype: torch.dtype = torch.float32
    offload: bool = False
    fp8_gather: bool = True
    cache_weights: bool = True

    @property
    def is_sharded(self) -> bool:
        return self.stage > 0 and self.ranks > 1

    @property
    def shards(self) -> int:
        return self.ranks // self.replicas if self.is_sharded else 1


@dataclass(frozen=True)
class Plan:
    """Bytes on the fullest rank."""

    kept: int  # on the device, between the micro-batches of a step
    working: int  # on top of that at the worst moment, activations aside; an estimate
    host: int
    gather_sent: float  # in one optimizer step, on a ring
    reduce_sent: float


class Planner:
    """For one model, with its dtypes and FP8 layers. It may be on the meta device."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = list(model.parameters())
        self.blocks = [list(block.parameters()) for block in find_blocks(model)]
        in_blocks = {weight for block in self.blocks for weight in block}
        self.root = [weight for weight in self.weights if weight not in in_blocks]
        self.trained = [weight for weight in self.weights if weight.requires_grad]
        self.travels_as_fp8 = {weight for matrix in exact_matrices(model) for weight in matrix}
        matrices = [matrix.weights for matrix in fp8_matrices(model)]
        self.cached = sum(w.numel() for m in matrices if all(w.requires_grad for w in m) for w in m)

    def plan(self, run: Run) -> Plan:
        movable = self._gradients(run) + sum(_share(w, run.shards) * _state_bytes(w) for w in self.trained)
        host = round(movable) if run.offload else 0
        kept = round(self._weights(run) + movable) - host
        return Plan(kept, self._working(run), host, self._gather_sent(run), self._reduce_sent(run))

    def _weights(self, run: Run) -> int:
        frees_blocks = run.is_sharded and run.stage == 3
        total = _bytes(self.root if frees_blocks else self.weights)
        if run.is_sharded:
            total += sum(_share(weight, run.shards) * weight.itemsize for weight in self.weights)
        elif run.ranks > 1:
            total += _bytes(self.trained)  # DDP's buckets
        return total + (2 * self.cached if run.cache_weights and not frees_blocks else 0)

    def _gradients(self, run: Run) -> int:
        shards = run.shards if run.stage >= 2 else 1
        return sum(_share(weight, shards) for weight in self.trained) * run.accumulate_dtype.itemsize

    def _working(self, run: Run) -> int:
        """The largest unit's fresh gradients and their packed copy; in stage 3, two blocks and a prefetch."""
        largest = max([self.root, *self.blocks], key=_bytes)
        packed = 4 + 2 if run.reduce_dtype == FP8 else run.reduce_dtype.itemsize
        total = _bytes(largest) + (packed * sum(w.numel() for w in largest) if run.ranks > 1 else 0)
        if run.is_sharded and run.stage == 3:
            total += 3 * max(map(_bytes, self.blocks), default=0)
        if run.accumulate_dtype == torch.float16 and not run.offload:  # the step reads them as fp32
            total = max(total, 2 * sum(_share(weight, run.shards) for weight in self.trained))
        return total

    def _gather_sent(self, run: Run) -> float:
        def once(weights: Iterable[Tensor]) -> int:
            coded = self.travels_as_fp8 if run.fp8_gather else set()
            sizes = (_share(w, run.shards) * (1 if w in coded else w.itemsize) for w in weights)
            return sum(sizes) * (run.shards - 1)

        times = 2 * run.micro_batches if run.stage == 3 else 1
        return once(self.root) + times * sum(once(block) for block in self.blocks)

    def _reduce_sent(self, run: Run) -> float:
        wire = 1 + 1 / FP8_BLOCK if run.reduce_dtype == FP8 else run.reduce_dtype.itemsize
        shard = wire * sum(_share(weight, run.shards) for weight in self.trained)
        replicas = run.ranks // run.shards
        scatters = run.micro_batches if run.stage >= 2 else 1
        return scatters * shard * (run.shards - 1) + 2 * shard * (replicas - 1) / replicas


def _share(weight: Tensor, shards: int) -> int:
    """The elements in the first shard, to whose size the others are padded."""
    return rows_per_rank(len(weight), shards) * weight.shape[1:].numel() if weight.ndim else 1


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _state_bytes(weight: Tensor) -> float:
    """For each element."""
    layout = state_layout(weight, amsgrad=False).values()
    return sum(shape.numel() * dtype.itemsize for shape, dtype in layout) / max(weight.numel(), 1)
