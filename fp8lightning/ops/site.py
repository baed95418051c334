"""Places in a model where a matrix is cast, and the guess that each keeps of its amax."""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_sites: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Site:
    """One cast in the model: the input, the weight or the gradient of one layer."""

    def __init__(self, name: str, role: str, dtype: torch.dtype) -> None:
        self.name, self.role, self.dtype = name, role, dtype
        self.used = False
        self._history: Tensor | None = None
        number = next(_numbers)
        _sites[number] = self
        # torch.compile would specialize on a number, and so compile every block anew; not on a tensor.
        self.handle = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.name, self.role, self.dtype)

    @staticmethod
    def of(handle: Tensor) -> "Site":
        return _sites[int(handle)]

    @property
    def exact(self) -> bool:
        """Whether only the definition's own scale will do. Weights gathered as FP8 depend on it."""
        return self.role == "weight"

    def history(self, device: torch.device) -> Tensor:
        """The largest amax before the last optimizer step, and since, as the bits of two float32.

        Kernels guess from the first and update the second. Any contents give a valid cast.
        """
        if self._history is None or self._history.device != device:
            _advance_at_every_optimizer_step()
            with torch.inference_mode(False):
                self._history = torch.zeros(2, dtype=torch.int32, device=device)
            self._guess, self._peak = self._history.unbind()
        return self._history


def advance_guesses() -> None:
    """Guess from the amaxes seen since the last call.

    Guesses stand still between optimizer steps, so that a recomputed forward gives the same bits.
    """
    sites = [site for site in _sites.values() if site._history is not None]
    if sites:
        peaks = [site._peak for site in sites]
        torch._foreach_copy_([site._guess for site in sites], peaks)
        torch._foreach_zero_(peaks)


@functools.cache
def _advance_at_every_optimizer_step() -> None:
    register_optimizer_step_post_hook(lambda *_: advance_guesses())
