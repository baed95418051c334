"""The optimizer step of both plugins: FP8 state, loss scaling, clipping, and skipping a non-finite step."""

from collections.abc import Callable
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
from fp8lightning.plugins.loss_scale import LossScale, divide, key_of
from fp8lightning.plugins.skipped_steps import ConsecutiveSkips

STATE_VERSION = 1


class _Skip(Exception):
    """Raised from a closure, to leave an optimizer's step before it has changed anything."""


class StepGuard:
    """With FP8Adam nothing here waits for the device. Any other optimizer costs one wait a step."""

    def __init__(self, fp8_optimizer: bool, max_skipped_steps: int) -> None:
        if not isinstance(max_skipped_steps, int) or max_skipped_steps < 1:
            raise ValueError(f"max_skipped_steps is a number of steps, 1 or more, not {max_skipped_steps!r}.")
        self.fp8_optimizer, self.max_skipped_steps = fp8_optimizer, max_skipped_steps
        self.loss_scale = LossScale()
        self.scales_loss = False
        self.grad_norm: Tensor | None = None  # of the last step, before clipping
        self._skipped = torch.zeros((), dtype=torch.int64)
        self._runs: dict[int, ConsecutiveSkips] = {}  # one for each optimizer
        self._clipped_norms: dict[int, Tensor] = {}
        self._divisor: Tensor | None = None

    @property
    def skipped_steps(self) -> int:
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

    def scaled(self, loss: Tensor) -> Tensor:
        return self.loss_scale.scaled(loss) if self.scales_loss else loss

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scales_loss:
            self.loss_scale.unscale(optimizer)

    def measure_before_clipping(self, optimizer: Optimizer) -> Tensor:
        """Clipping can hide an infinity, so the step remembers this norm."""
        self.unscale(optimizer)
        norm = self._clipped_norms[key_of(optimizer)] = global_norm(gradients_of(optimizer))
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
        run = self._runs.setdefault(key_of(optimizer), ConsecutiveSkips())
        result, bad = None, None

        def checked_closure() -> Any:
            nonlocal result, bad
            result = None if closure is None else closure()
            self.unscale(optimizer)
            bad = self._inspect(optimizer)
            run.judge(bad, self.max_skipped_steps)
            if isinstance(optimizer, FP8Adam):
                optimizer.found_inf, optimizer.grad_scale = bad, self._divisor  # type: ignore[attr-defined]
            elif bad:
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
        if bad is not None:
            self._skipped = self._skipped.to(bad.device) + bad
            if self.scales_loss:
                self.loss_scale.after_step(bad)
            run.count(bad, model, self.max_skipped_steps)
        return result

    def _inspect(self, optimizer: Optimizer) -> Tensor:
        """Whether the gradients are non-finite, or were before they were clipped."""
        before = self._clipped_norms.pop(key_of(optimizer), None)
        untouched_since = before is not None and self._divisor is not None
        now = before if untouched_since else global_norm(gradients_of(optimizer))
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
        check_version("This checkpoint's precision state", state["version"], STATE_VERSION)
        self._skipped.fill_(state["skipped_steps"])
        self.loss_scale.scale.fill_(state["loss_scale"])
        self.loss_scale.good_steps.fill_(state["steps_at_loss_scale"])

    def forget_optimizers(self) -> None:
        for run in self._runs.values():
            run.close()
        self._runs.clear()
