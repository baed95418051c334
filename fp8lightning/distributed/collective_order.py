"""Keeping collectives in step when ranks run different parts of a model.

Before an all-gather or a reduction, every rank names the one that it wants, over a CPU group that never
waits for a GPU. All take part in the most urgent, whether they asked for it or not, until each has had
its own. So a rank that skips a block still sends its shard of that block, and zeros for its gradients.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum
from functools import lru_cache

import torch
import torch.distributed as dist


class Task(IntEnum):
    """In rising urgency. A reduction thus runs only once every rank has reached backward."""

    IDLE = 0
    REDUCE = 1
    BACKWARD_ALL_GATHER = 2
    FORWARD_ALL_GATHER = 3


@lru_cache(maxsize=1)
def _host_group(world: dist.ProcessGroup, timeout: timedelta | None) -> dist.ProcessGroup:
    """One for all the runs of a process: torch never frees a group."""
    group = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)  # every rank is a member
    return group


class CollectiveOrder:
    """With `static_graph` the user promises that ranks want the same, and nothing is exchanged."""

    def __init__(self, units: int, static_graph: bool, timeout: timedelta | None) -> None:
        self._units = units
        self._group = None if static_graph else _host_group(dist.group.WORLD, timeout)
        self.helpers: dict[Task, Callable[[int], None]] = {}  # how to take part in a task, given its unit

    def await_turn(self, task: Task, unit: int) -> None:
        """Return when all ranks are about to run this task."""
        if self._group is None:
            return
        wanted = task * self._units + self._urgency(task, unit)
        while (chosen := self._maximum([wanted])[0]) != wanted:
            other, urgency = divmod(chosen, self._units)
            self.helpers[Task(other)](self._urgency(Task(other), urgency))

    def settle(self) -> None:
        """Help the other ranks until all have come here. It must precede any collective of another kind."""
        self.await_turn(Task.IDLE, 0)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        return list(flags) if self._group is None else [bool(flag) for flag in self._maximum(flags)]

    def _urgency(self, task: Task, unit: int) -> int:
        """Whoever is furthest behind goes first: early units in forward, late ones after. Its own inverse."""
        return self._units - 1 - unit if task == Task.FORWARD_ALL_GATHER else unit

    def _maximum(self, values: Sequence[int]) -> list[int]:
        message = torch.tensor(values, dtype=torch.int32, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, group=self._group)
        return message.tolist()
