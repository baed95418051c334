"""The places in a model where a matrix is cast, and the guess that each keeps of its amax."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_ROWS_IN_A_TABLE = 256
# The kernel checks a matrix's rows only when its guess fails, as a new huge row makes it do. Dropping all
# guesses now and then catches one that has grown slowly.
_STEPS_BETWEEN_ROW_CHECKS = 64
# A compiled graph names a quantizer by its number.
_by_number: "weakref.WeakValueDictionary[int, Quantizer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_finished_hooks: list[torch.utils.hooks.RemovableHandle] = []


class ScaleGuesses:
    """What one conversion's quantizers keep on the device: a row of four int32 for each.

    The first two are the bits of two float32, which only kernels use, and for which any value is valid: the
    guess of the amax, and the largest amax since the last optimizer step. Guesses stand still between steps,
    so that a recomputed forward pass gives the same bits. The third is a flag, raised by a cast that flushes
    too many rows.
    """

    def __init__(self) -> None:
        self.quantizers: list[Quantizer] = []
        self._tables: dict[torch.device, list[Tensor]] = {}
        self._steps = 0

    def row(self, index: int, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return self._tables_on(device)[index // _ROWS_IN_A_TABLE][index % _ROWS_IN_A_TABLE]

    def advance(self) -> None:
        """Guess from the amaxes seen since the last call. A quantizer that has seen none keeps its guess."""
        self._steps += 1
        for table in itertools.chain(*self._tables.values()):
            guess, peak = table[:, 0], table[:, 1]
            if self._steps % _STEPS_BETWEEN_ROW_CHECKS:
                torch.where(peak > 0, peak, guess, out=guess)
                peak.zero_()
            else:
                table[:, :2] = 0

    def flags(self, device: torch.device) -> Tensor:
        """One for each quantizer, from all devices."""
        if not self.quantizers:
            return torch.zeros(0, dtype=torch.int32, device=device)
        homes = dict.fromkeys([device, *self._tables])
        flags = [torch.cat([table[:, 2] for table in self._tables_on(home)]).to(device) for home in homes]
        return sum(flags[1:], flags[0])[: len(self.quantizers)]

    def clear_flags(self) -> None:
        for table in itertools.chain(*self._tables.values()):
            table[:, 2].zero_()

    def _tables_on(self, device: torch.device) -> list[Tensor]:
        if not self._tables:
            self._advance_after_optimizer_steps()
        tables = self._tables.setdefault(device, [])
        while len(tables) * _ROWS_IN_A_TABLE < len(self.quantizers):
            with torch.inference_mode(False):
                tables.append(torch.zeros(_ROWS_IN_A_TABLE, 4, dtype=torch.int32, device=device))
        return tables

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
        self._index = len(self.guesses.quantizers)
        self.guesses.quantizers.append(self)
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
            row = self._rows[device] = self.guesses.row(self._index, device)
        return row

    def raise_flag(self, flushes: Tensor) -> None:
        self.history(flushes.device)[2].bitwise_or_(flushes)
