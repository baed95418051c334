"""Recording every collective below Python, where nothing can go round the recorder."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.distributed.toys import fit

# Operator -> its kind, the argument that holds all ranks' data, and how often a ring sends each byte.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0, 2),
    "_allgather_base_": ("all_gather", 0, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 1),
    "alltoall_base_": ("all_to_all", 1, 1),
}
BOOKKEEPING = (torch.int32, torch.int64, torch.float64)  # the order of collectives, DDP's maps, the norm


class Collective(NamedTuple):
    kind: str
    dtype: torch.dtype
    numel: int
    sent_bytes: float  # by each rank, on a ring


class Traffic(TorchDispatchMode):
    """`events` holds a Collective for each that moves weights, gradients or scales, and any marks added."""

    def __init__(self):
        super().__init__()
        self.events = []

    @property
    def collectives(self):
        return [event for event in self.events if isinstance(event, Collective)]

    def sent_bytes(self, *kinds):
        return sum(event.sent_bytes for event in self.collectives if not kinds or event.kind in kinds)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and func._opname in _OPERATORS:
            kind, position, passes = _OPERATORS[func._opname]
            tensor = args[position][0] if isinstance(args[position], list) else args[position]
            ranks = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject))).size()
            if tensor.dtype not in BOOKKEEPING:
                sent = passes * tensor.nbytes * (ranks - 1) / ranks
                self.events.append(Collective(kind, tensor.dtype, tensor.numel(), sent))
        return func(*args, **kwargs or {})


def recorded(model, strategy, **options):
    """The traffic of one optimizer step, after the first."""
    traffic = Traffic()

    def start_batch(*_):
        if model.global_step == 1:
            if not traffic.events:
                traffic.__enter__()
            traffic.events.append("micro-batch")

    model.on_train_end = lambda: traffic.__exit__(None, None, None)
    model.on_train_batch_start = start_batch
    fit(model, strategy, steps=2, **options)
    return traffic
