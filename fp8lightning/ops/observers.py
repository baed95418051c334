"""Watching the casts to FP8, as the monitor does."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor

from fp8lightning.ops.quantizer import Quantizer

Observer = Callable[[Quantizer, Tensor, Tensor], None]
_PIECE = 2**23  # entries
_observers: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call `observer(quantizer, values, values_after_the_cast)` at every cast, in float32 pieces."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def is_observed() -> bool:
    return len(_observers) > 0


def show(
    quantizer: Quantizer, shape: tuple[int, int], piece: Callable[[slice], tuple[Tensor, Tensor]]
) -> None:
    """`piece(rows)` gives some rows of a matrix of `shape`, before and after its cast.

    Full float32 copies could exhaust the memory of a run that fits until it is first watched.
    """
    height, count = shape[0], max(1, _PIECE // shape[1])
    for first in range(0, height if _observers else 0, count):
        values, after = piece(slice(first, min(first + count, height)))
        for observer in _observers:
            observer(quantizer, values, after)
