"""Watching the casts to FP8, as the monitor does."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor

from fp8lightning.ops.site import Site

Observer = Callable[[Site, Tensor, Tensor], None]
_observers: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call `observer(site, values, values_after_the_cast)` at every cast, in float32."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def is_observed() -> bool:
    return len(_observers) > 0


def show(site: Site, values: Tensor, after: Tensor) -> None:
    for observer in _observers:
        observer(site, values, after)
