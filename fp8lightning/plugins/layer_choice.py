"""Moving layers into and out of FP8 as training shows what they are. All ranks decide alike."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8lightning.backends.conversion import Conversion
from fp8lightning.backends.first_pass import FirstPass
from fp8lightning.backends.report import abridged, announce
from fp8lightning.backends.selection import INPUT_LAYER, OUTPUT_LAYER, Findings
from fp8lightning.layers.model_matrices import layers_by_quantizer
from fp8lightning.plugins.small_matmuls import Rates, advice
from fp8lightning.plugins.step_guard import StepGuard


class LayerChoice:
    """The first step finds the first and last layers. Every step checks that no cast flushed its rows.

    A step that fails the check is skipped on the device. The host learns of it a step later, so it never
    waits, and then moves the layer to high precision.
    """

    def __init__(self, conversion: Conversion, guard: StepGuard) -> None:
        self.conversion, self._guard = conversion, guard
        guard.veto = self._flushed_rows
        self.device = torch.device("cpu")
        self._first_pass: FirstPass | None = FirstPass(conversion.options.keep_ends)
        self._flags: Tensor | None = None  # of this step, by quantizer
        self._on_their_way: tuple[Tensor, torch.cuda.Event | None] | None = None  # those of the last step
        self._due: set[nn.Module] = set()  # layers that leave FP8 after the next step

    def restart(self) -> None:
        """For a model with other layers."""
        self.conversion.findings = Findings()
        self._first_pass, self._due = FirstPass(self.conversion.options.keep_ends), set()
        self._flags = self._on_their_way = None

    @property
    def is_watching(self) -> bool:
        return self._first_pass is not None

    def keep_first_guess(self) -> None:
        self._first_pass = None

    def watching(self, sees_loss: bool) -> AbstractContextManager[None]:
        """For each forward pass of training."""
        if self._first_pass is None:
            return nullcontext()
        if not self._first_pass.has_begun:
            self._convert_again()  # a hook may have added modules since, such as a reference model
        return self._first_pass.watching(self.conversion.selections, sees_loss)

    def _flushed_rows(self) -> Tensor | None:
        """Whether to skip the step that is about to be taken."""
        self._flags = self._on_any_rank(self.conversion.backend.guesses.flags(self.device))
        return self._flags.any() if len(self._flags) else None

    def settle(self, even_without_step: bool = False) -> None:
        """After an optimizer step, once no graph is left whose layers a backward pass could run again."""
        if self._flags is not None:
            self.conversion.backend.guesses.clear_flags()
        elif even_without_step:  # the flags stay raised, to veto a step that is still to come
            self._flushed_rows()
        if self._flags is None:
            return
        flags, self._flags = self._flags, None
        self._receive()
        outliers, self._due = self._due, set()
        event = torch.cuda.Event() if flags.is_cuda else None
        self._on_their_way = flags.to("cpu", non_blocking=True), event
        if event is not None:
            event.record()
        if self._first_pass is not None:
            self._receive()
            outliers |= self._due | self._finish_first_pass(self._first_pass)
            self._first_pass, self._due = None, set()
        elif outliers <= self.conversion.findings.outliers:
            return
        self.conversion.findings.outliers |= outliers
        self._convert_again()

    def _receive(self) -> None:
        if self._on_their_way is not None:
            (flags, event), self._on_their_way = self._on_their_way, None
            if event is not None:
                event.synchronize()
            if raised := [index for index, flag in enumerate(flags.tolist()) if flag]:
                quantizers = self.conversion.backend.guesses.quantizers
                for model in self.conversion.selections:
                    layers = layers_by_quantizer(model)
                    self._due.update(layer for index in raised for layer in layers.get(quantizers[index], ()))

    def _finish_first_pass(self, seen: FirstPass) -> set[nn.Module]:
        """Note the first and last layers, and return those with huge rows."""
        layers = list(self._candidates().values())
        sets = seen.called, seen.first, seen.last, seen.outliers
        table = torch.tensor([[layer in each for layer in layers] for each in sets], dtype=torch.int32)
        called, first, last, outliers = (
            {layer for layer, flag in zip(layers, row, strict=True) if flag}
            for row in self._on_any_rank(table.to(self.device)).tolist()
        )
        ends = {layer: INPUT_LAYER if layer in first else None for layer in called}
        self.conversion.findings.ends |= ends | dict.fromkeys(last, OUTPUT_LAYER)
        if self.device.type == "cuda" and (message := advice(seen.sizes.values(), Rates.of(self.device))):
            announce(f"fp8lightning: {message}")
        return outliers

    def _convert_again(self) -> None:
        before = self._reasons()
        self.conversion.apply_again()
        after = self._reasons()
        moved = {
            name: after.get(name)
            for name in before.keys() | after.keys()
            if before.get(name) != after.get(name)
        }
        for reason in dict.fromkeys(moved.values()):
            names = ", ".join(abridged(sorted(name for name in moved if moved[name] == reason)))
            announce(
                f"fp8lightning: now in high precision, {reason}: {names}"
                if reason
                else f"fp8lightning: now in FP8: {names}"
            )

    def _reasons(self) -> dict[str, str]:
        return {k: v for each in self.conversion.selections.values() for k, v in each.high_precision.items()}

    def _candidates(self) -> dict[str, nn.Module]:
        """By a name that torch.compile does not change."""
        return {
            f"{index}:" * bool(index) + name.replace("_orig_mod.", ""): layer
            for index, selection in enumerate(self.conversion.selections.values())
            for name, layer in selection.candidates.items()
        }

    def _on_any_rank(self, flags: Tensor) -> Tensor:
        if self._guard.across_ranks and flags.numel():
            dist.all_reduce(flags, dist.ReduceOp.MAX)
        return flags

    def state_dict(self) -> dict[str, Any]:
        self._receive()
        selections = self.conversion.selections.values()

        def names(layers: Iterable[nn.Module]) -> list[str]:
            wanted = set(layers)
            return [name for name, layer in self._candidates().items() if layer in wanted]

        return {
            "found": self._first_pass is None,
            "first": names(layer for each in selections for layer in each.first),
            "last": names(layer for each in selections for layer in each.last),
            "huge_rows": names(self.conversion.findings.outliers),
            "huge_rows_due": names(self._due),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """None is from a release that went by the order of the model's attributes, which the run keeps."""
        self.restart()
        candidates, findings = self._candidates(), self.conversion.findings

        def layers(names: Sequence[str]) -> set[nn.Module]:
            return {candidates[name] for name in names if name in candidates}

        if state is None:
            findings.by_order_alone = True
        elif state["found"]:
            findings.ends = dict.fromkeys(candidates.values()) | dict.fromkeys(
                layers(state["first"]), INPUT_LAYER
            )
            findings.ends |= dict.fromkeys(layers(state["last"]), OUTPUT_LAYER)
            findings.outliers, self._due = layers(state["huge_rows"]), layers(state["huge_rows_due"])
        if state is None or state["found"]:
            self.keep_first_guess()
        self._convert_again()
