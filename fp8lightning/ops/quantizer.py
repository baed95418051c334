"""The places in a model where a matrix is cast, and the guess that each keeps of its amax."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_ROWS_IN_A_TABLE = 1024
# A compiled graph names a quantizer by its number.
_by_number: "weakref.WeakValueDictionary[int, Quantizer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_finished_hooks: list[torch.utils.hooks.RemovableHandle] = []


class ScaleGuesses:
    """The amax history of one conversion's quantizers. Only kernels use it, and any contents are valid.

    A quantizer's row holds its guess, and the largest amax since the last optimizer step, as the bits of two
    float32. Guesses stand still between steps, so that a recomputed forward pass gives the same bits.
    """

    def __init__(self) -> None:
        self._tables: list[Tensor] = []
        self._free_rows: dict[torch.device, Iterator[Tensor]] = {}

    def new_row(self, device: torch.device) -> Tensor:
        if not self._tables:
            self._advance_after_optimizer_steps()
        if (row := next(self._free_rows.get(device, iter(())), None)) is not None:
            return row
        with torch.inference_mode(False):
            table = torch.zeros(_ROWS_IN_A_TABLE, 4, dtype=torch.int32, device=device)  # rows of 16 bytes
            self._free_rows[device] = iter(table.unbind())
        self._tables.append(table)
        return self.new_row(device)

    def advance(self) -> None:
        """Guess from the amaxes seen since the last call. A quantizer that has seen none keeps its guess."""
        for table in self._tables:
            guess, peak = table[:, 0], table[:, 1]
            torch.where(peak > 0, peak, guess, out=guess)
            peak.zero_()

    def _advance_after_optimizer_steps(self) -> None:
        # A bare loop never shows us its optimizer, and a frozen teacher has none of its own.
        alive = weakref.ref(self)

        def hook(*_: Any) -> None:
            if guesses := alive():
                guesses.advance()

        weakref.finalize(self, _finished_hooks.append, register_optimizer_step_post_hook(hook))
        while _finished_hooks:  # not in the finalizer, which may run while torch loops over its hooks
            _finished_hooks.pop().remove()


class Quantizer:
    """One cast in the model: that of the "input", the "weight" or the "gradient" of one layer."""

    def __init__(self, name: str, role: str, dtype: torch.dtype, guesses: ScaleGuesses | None = None) -> None:
        self.name, self.role, self.dtype = name, role, dtype
        # Only the definition's own scale will do for a weight, so that an FP8 all-gather changes nothing.
        self.exact = role == "weight"
        self.used = False
        self.guesses = guesses or ScaleGuesses()
        self._rows: dict[torch.device, Tensor] = {}
        number = next(_numbers)
        _by_number[number] = self
        # torch.compile would specialize on a number, and so compile every block anew; not on a tensor.
        self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def of(handle: Tensor) -> "Quantizer":
        return _by_number[int(handle)]

    def history(self, device: torch.device) -> Tensor:
        """Its row of `guesses`."""
        row = self._rows.get(device)
        if row is None:
            row = self._rows[device] = self.guesses.new_row(device)
        return row
