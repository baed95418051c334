"""The optimizer step of both plugins: FP8 state, loss scaling, clipping, and skipping a non-finite step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fp8lightning.backends.report import announce
from fp8lightning.distributed.norm import global_norm, gradients_of
from fp8lightning.formats import check_version
from fp8lightning.optim.adam import FP8Adam
from fp8lightning.optim.conversion import make_fp8, why_not_fp8
from fp8lightning.optim.master import keep_fp32_copies
from fp8lightning.optim.shards import local
from fp8lightning.plugins.buffer_snapshots import BufferSnapshots
from fp8lightning.plugins.finite_probes import ForwardProbes, Place, Probe
from fp8lightning.plugins.loss_scale import LossScale, divide, key_of
from fp8lightning.plugins.skipped_steps import SkippedSteps

STATE_VERSION = 2  # it adds the plugin's choice of layers to version 1


class _Skip(Exception):
    """Raised from a closure, to leave an optimizer's step before it has changed anything."""


class StepGuard:
    """With FP8Adam nothing here waits for the device. Any other optimizer costs one wait a step.

    `veto` is called once in each step, when the gradients are ready. Where it returns a true scalar, which
    must be the same on all ranks, the step is skipped and counted, but is not taken for a non-finite one.
    """

    def __init__(self, fp8_optimizer: bool, max_skipped_steps: int) -> None:
        if not isinstance(max_skipped_steps, int) or max_skipped_steps < 1:
            raise ValueError(f"max_skipped_steps is a number of steps, 1 or more, not {max_skipped_steps!r}.")
        self.fp8_optimizer, self.max_skipped_steps = fp8_optimizer, max_skipped_steps
        self.loss_scale = LossScale()
        self.scales_loss = False
        self.across_ranks = False  # whether all ranks of the default process group step together
        self.veto: Callable[[], Tensor | None] | None = None
        self.grad_norm: Tensor | None = None  # of the last step, before clipping
        self._skipped = torch.zeros((), dtype=torch.int64)
        self._history = SkippedSteps(max_skipped_steps)
        self._buffers = BufferSnapshots()
        self._probes = ForwardProbes()
        self._losses: list[Tensor] = []  # under fp16, those that the gradients come from
        self._losses_are_used = False
        self._gradient_norms: dict[int, Tensor] = {}  # by the `id` of each local gradient
        self._clipped_norms: dict[int, Tensor] = {}
        self._divisor: Tensor | None = None

    @property
    def skipped_steps(self) -> int:
        self._history.announce_now()
        return int(self._skipped)

    def has_adopted(self, optimizer: Optimizer) -> bool:
        return vars(optimizer).get("_fp8_guard") is self

    def adopt(self, optimizer: Optimizer) -> None:
        """Give the optimizer FP8 state if it can take it, and else fp32 copies of 16-bit weights."""
        if self.has_adopted(optimizer):
            return
        vars(optimizer)["_fp8_guard"] = self
        name = type(optimizer).__name__
        if isinstance(optimizer, FP8Adam) or (self.fp8_optimizer and make_fp8(optimizer)):
            announce(f"fp8lightning: {name} has FP8 state")
        else:
            keep_fp32_copies(optimizer)
            reason = why_not_fp8(optimizer) if self.fp8_optimizer else "fp8_optimizer is off"
            announce(f"fp8lightning: {name} keeps its own state: {reason}")

    @contextmanager
    def training_forward(self, *models: nn.Module) -> Iterator[None]:
        """For each forward pass that a step may follow."""
        self._buffers.before_forward(models)
        history = self._history
        with self._probes.watching(models, history.is_stopping) if history.needs_probes else nullcontext():
            yield

    def scaled(self, loss: Tensor) -> Tensor:
        """For each loss, before its backward pass."""
        value = local(loss.detach())
        value = value.sum() if value.ndim else value
        if self._history.needs_probes:
            self._probes.add_loss(value)
        if not self.scales_loss:
            return loss
        self._losses = [value] if self._losses_are_used else [*self._losses, value]
        self._losses_are_used = False
        return self.loss_scale.scaled(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scales_loss:
            self.loss_scale.unscale(optimizer)

    def measure_before_clipping(self, optimizer: Optimizer) -> Tensor:
        """Clipping can hide an infinity, so the step remembers this norm."""
        self.unscale(optimizer)
        norm = self._clipped_norms[key_of(optimizer)] = self._measure(optimizer)
        return norm

    def clip_by_norm(self, optimizer: Optimizer, max_norm: float, step_is_next: bool) -> None:
        """If nothing reads the gradients before the step, FP8Adam's kernel scales them as it reads them."""
        divisor = ((self.measure_before_clipping(optimizer) + 1e-6) / max_norm).clamp(min=1)
        if step_is_next and isinstance(optimizer, FP8Adam):
            self._divisor = divisor
        else:
            divide(gradients_of(optimizer), divisor)

    def step(
        self, optimizer: Optimizer, model: nn.Module, closure: Callable[[], Any] | None, **kwargs: Any
    ) -> Any:
        """Run the closure, which leaves the gradients ready, and step unless they are non-finite."""
        result, bad, vetoed, skip = None, None, None, None
        probes: list[Probe] = []

        def checked_closure() -> Any:
            nonlocal result, bad, vetoed, skip, probes
            result = None if closure is None else closure()
            self.unscale(optimizer)
            if bad is None and self.veto is not None:  # L-BFGS calls its closure several times
                vetoed = self.veto()
            bad = self._inspect(optimizer)
            skip = bad if vetoed is None else bad.to(vetoed.device) | vetoed
            probes = self._probes.take() + self._gradient_probes(optimizer, model)
            if isinstance(optimizer, FP8Adam):
                optimizer.found_inf, optimizer.grad_scale = skip, self._divisor  # type: ignore[attr-defined]
            elif skip:
                raise _Skip
            return result

        try:
            result = optimizer.step(closure=checked_closure, **kwargs)
        except _Skip:
            pass
        finally:
            self._divisor = None
            if isinstance(optimizer, FP8Adam):
                optimizer.found_inf = optimizer.grad_scale = None  # type: ignore[attr-defined]
        if bad is not None and skip is not None:
            self._skipped = self._skipped.to(skip.device) + skip
            self._buffers.after_step(key_of(optimizer), skip)
            lost = bad if vetoed is None else skip & ~vetoed
            if self.scales_loss:
                lost = lost & ~self.loss_scale.after_step(lost, self._losses, self.across_ranks)
                self._losses_are_used = True
            self._history.record(key_of(optimizer), lost, probes)
        return result

    def _measure(self, optimizer: Optimizer) -> Tensor:
        """Of several measurements in a step the first is kept for the probes, as clipping hides the cause."""
        is_first = self._history.needs_probes and not self._gradient_norms
        return global_norm(gradients_of(optimizer), self._gradient_norms if is_first else None)

    def _gradient_probes(self, optimizer: Optimizer, model: nn.Module) -> list[Probe]:
        """From the last parameter to the first, which is about the order of the backward pass."""
        norms, self._gradient_norms = self._gradient_norms, {}
        offloaded = getattr(optimizer, "gradients", None) or {}
        probes = []
        for name, param in model.named_parameters() if norms else ():
            gradient = offloaded.get(param, param.grad)
            if gradient is not None and (norm := norms.get(id(local(gradient)))) is not None:
                probes.append((Place("gradient", name), norm))
        return probes[::-1]

    def _inspect(self, optimizer: Optimizer) -> Tensor:
        """Whether the gradients are non-finite, or were before they were clipped."""
        before = self._clipped_norms.pop(key_of(optimizer), None)
        untouched_since = before is not None and self._divisor is not None
        now = before if untouched_since else self._measure(optimizer)
        assert now is not None
        self.grad_norm = now if before is None else before
        return ~(self.grad_norm + now).isfinite()

    def state_dict(self) -> dict[str, Any]:
        self.loss_scale.update()
        return {
            "version": STATE_VERSION,
            "skipped_steps": self.skipped_steps,
            "loss_scale": float(self.loss_scale.scale),
            "steps_at_loss_scale": int(self.loss_scale.good_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version("This checkpoint's precision state", state["version"], 1, STATE_VERSION)
        self._skipped.fill_(state["skipped_steps"])
        self.loss_scale.scale.fill_(state["loss_scale"])
        self.loss_scale.good_steps.fill_(state["steps_at_loss_scale"])

    def forget_optimizers(self) -> None:
        self._history.announce_now()
        self._history = SkippedSteps(self.max_skipped_steps)
        self._buffers, self._probes = BufferSnapshots(), ForwardProbes()
