"""Being rank 0 of many in one process, and counting what its collectives would send."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch._ops import OpOverload
from torch.testing._internal.distributed.fake_pg import FakeStore

from fp8lightning.app.errors import require
from fp8lightning.app.planning.replacing import replacing
from fp8lightning.app.planning.untouched import SMALL, map_leaves, tensors_in
from fp8lightning.app.planning.work import Work

# Operator -> its name in a plan, the argument with all ranks' data, and how often a ring sends each byte.
_COLLECTIVES = {
    "allreduce_": ("all-reduce", 0, 2),
    "_allgather_base_": ("all-gather", 0, 1),
    "allgather_": ("all-gather", 0, 1),
    "_reduce_scatter_base_": ("reduce-scatter", 1, 1),
    "alltoall_base_": ("all-to-all", 1, 1),
    "broadcast_": ("broadcast", 0, 1),
}
_IN_PLACE = ("allreduce_", "broadcast_")


class FirstRank(LightningEnvironment):
    """Rank 0, whatever the environment variables say. It starts no others."""

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @override
    def local_rank(self) -> int:
        return 0

    @override
    def node_rank(self) -> int:
        return 0


@contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """Process groups of `count` ranks, whose collectives return at once."""
    if count == 1:
        yield
        return
    require(not dist.is_initialized(), "Plan several ranks in a process that has no process group.")
    new_group = dist.new_group

    def new_fake_group(*args: Any, **kwargs: Any) -> Any:  # one that asks for gloo would wait for the others
        kwargs["backend"] = "fake"
        return new_group(*args, **kwargs)

    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        with replacing(dist, "new_group", new_fake_group):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def run_collective(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], work: Work) -> Any:
    """Count a `c10d` operator, and run it without its large tensors, which the fake group would copy."""
    name, tensors = op.overloadpacket.__name__, tensors_in(args)
    is_large = any(tensor.numel() > SMALL for tensor in tensors)
    require(name in _COLLECTIVES or not is_large, f"Cannot plan this run: there is no rule to count {op}.")
    if name in _COLLECTIVES:
        kind, position, passes = _COLLECTIVES[name]
        group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        ranks = dist.ProcessGroup.unbox(group).size()
        nbytes = sum(tensor.nbytes for tensor in tensors_in([args[position]]))
        work.sent_bytes[kind] += passes * nbytes * (ranks - 1) // ranks
        if name not in _IN_PLACE:  # one local copy
            work.launch(kind, _local_bytes(name, tensors))
    if is_large:
        args = map_leaves(lambda x: x.new_empty(0) if isinstance(x, Tensor) else x, args)
    return op(*args, **kwargs)


def _local_bytes(name: str, tensors: list[Tensor]) -> int:
    output = tensors[0]
    return 2 * output.nbytes if name == "_reduce_scatter_base_" else sum(tensor.nbytes for tensor in tensors)
