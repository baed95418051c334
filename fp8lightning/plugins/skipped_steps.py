"""Announcing the first step that is lost to non-finite gradients, and stopping a run that loses most."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fp8lightning.plugins.finite_probes import Place, Probe, first_non_finite

_STEPS_BETWEEN_READS = 5
_UNKNOWN = "on another rank, or in the gradient norm"


class _Step(NamedTuple):
    optimizer_key: int
    number: int
    places: list[Place]
    values: Tensor  # on the host: whether the step was lost, and then a value for each place
    copied: torch.cuda.Event | None

    def read(self) -> list[float]:
        if self.copied is not None:
            self.copied.synchronize()
        return self.values.tolist()


class SkippedSteps:
    """The host reads each step's outcome some steps late, so it never waits.

    It stops once `limit` of an optimizer's last `2 * limit - 1` steps are lost. That depends only on
    outcomes that all ranks share, read at fixed steps, so they all stop in the same one.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.is_stopping = False  # if so, every layer is probed, and the next lost step is the last
        self._is_announced = False
        self._counts: Counter[int] = Counter()  # by optimizer, as is the next
        self._outcomes: dict[int, deque[bool]] = {}
        self._unread: deque[_Step] = deque()

    @property
    def needs_probes(self) -> bool:
        return self.is_stopping or not self._is_announced

    def record(self, optimizer_key: int, lost: Tensor, probes: list[Probe]) -> None:
        self._counts[optimizer_key] += 1
        probes = [(place, value) for place, value in probes if value.device == lost.device]
        values = _stacked([lost, *(value for _, value in probes)]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(lost.device).record_event() if lost.is_cuda else None
        step = _Step(optimizer_key, self._counts[optimizer_key], [p for p, _ in probes], values, copied)
        self._unread.append(step)
        if self.is_stopping:
            self._read(len(self._unread))
            self._stop_if_lost(step)
        elif len(self._unread) == 2 * _STEPS_BETWEEN_READS:
            self._read(_STEPS_BETWEEN_READS)

    def announce_now(self) -> None:
        """It waits for the device. It decides nothing, so one rank may call it alone."""
        for step in self._unread:
            self._announce_if_first(step, step.read())

    def _read(self, count: int) -> None:
        for _ in range(count):
            step = self._unread.popleft()
            values = step.read()
            self._announce_if_first(step, values)
            outcomes = self._outcomes.setdefault(step.optimizer_key, deque(maxlen=2 * self.limit - 1))
            outcomes.append(bool(values[0]))
        self.is_stopping = any(sum(outcomes) >= self.limit for outcomes in self._outcomes.values())

    def _announce_if_first(self, step: _Step, values: list[float]) -> None:
        if self._is_announced or not values[0]:
            return
        self._is_announced = True
        place, where = first_non_finite(step.places, values[1:]) or (None, _UNKNOWN)
        # All ranks share the gradients, but only some may have had the batch that caused them.
        if not dist.is_initialized() or dist.get_rank() == 0 or (place and place.kind != "gradient"):
            print(
                f"fp8lightning: skipped step {step.number} of this run, as its gradients were not finite. "
                f"{_sentence(where)} Further skips are counted in `skipped_steps`, and training stops if "
                "most steps are lost.",
                flush=True,
            )

    def _stop_if_lost(self, step: _Step) -> None:
        lost, *values = step.read()
        outcomes = self._outcomes[step.optimizer_key]
        if lost and sum(outcomes) >= self.limit:
            _, where = first_non_finite(step.places, values) or (None, _UNKNOWN)
            raise FloatingPointError(
                f"The gradients of {sum(outcomes)} of the last {len(outcomes)} steps were not finite. "
                f"{_sentence(where)} No such step has changed the weights. Check the data and the learning "
                "rate; if a layer's values are merely large, `exclude` it."
            )


def _sentence(where: str) -> str:
    subject = f"On rank {dist.get_rank()}, non-finite" if dist.is_initialized() else "Non-finite"
    return f"{subject} values begin {where}."


def _stacked(scalars: list[Tensor]) -> Tensor:
    """As fp32. A dtype at a time, because a GPU stacks mixed dtypes with a launch for each tensor."""
    by_dtype = defaultdict(list)
    for index, scalar in enumerate(scalars):
        by_dtype[scalar.dtype].append(index)
    widened: dict[int, Tensor] = {}
    for dtype, indices in by_dtype.items():
        alike = [scalars[index] for index in indices]
        widened.update(
            zip(indices, alike if dtype == torch.float32 else torch.stack(alike).float(), strict=True)
        )
    return torch.stack([widened[index] for index in range(len(scalars))])
