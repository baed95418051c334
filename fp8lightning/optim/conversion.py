"""Turning a plain Adam or AdamW into FP8Adam or FP8AdamW, without replacing the object."""

from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from fp8lightning.optim.adam import FP8Adam, FP8AdamW
from fp8lightning.optim.master import drop_master_weights
from fp8lightning.optim.state import unsupported

_FP8_CLASSES: dict[type, type[FP8Adam]] = {torch.optim.Adam: FP8Adam, torch.optim.AdamW: FP8AdamW}


def make_fp8(optimizer: Optimizer) -> bool:
    """Give a plain Adam or AdamW FP8 state, keeping its schedulers, hooks and progress.

    Returns whether `optimizer` is FP8 afterwards. If not, it is untouched and `why_not_fp8` says why.
    """
    if isinstance(optimizer, FP8Adam):
        return True
    if why_not_fp8(optimizer):
        return False
    drop_master_weights(optimizer)
    optimizer.__class__ = _FP8_CLASSES[type(optimizer)]
    assert isinstance(optimizer, FP8Adam)
    optimizer._patch_step_function()
    if "step" in vars(optimizer):
        optimizer.step = MethodType(_step_seen_by_schedulers, optimizer)  # type: ignore[method-assign]
    optimizer._adopt_state({})
    for group in optimizer.param_groups:
        for param in group["params"]:
            if optimizer.state.get(param):
                optimizer._state_of(param, group)
    return True


def why_not_fp8(optimizer: Optimizer) -> str | None:
    """Why `make_fp8` leaves this optimizer alone, if it does."""
    if isinstance(optimizer, FP8Adam):
        return None
    if type(optimizer) not in _FP8_CLASSES:
        return "it is not a plain torch.optim.Adam or AdamW"
    step = vars(optimizer).get("step")
    if step and not hasattr(step, "_wrapped_by_lr_sched") and not hasattr(step, "keeps_master_weights"):
        return "its step method has been replaced"
    for group in optimizer.param_groups:
        if group["differentiable"]:
            return "it is differentiable"
        for param in group["params"]:
            if param.requires_grad and (reason := unsupported(param)):
                return f"it holds a parameter that FP8Adam cannot step: {reason}"
    return None


def _step_seen_by_schedulers(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A scheduler wraps `step` on the instance, round the old class's function. This takes its place."""
    optimizer._opt_called = True
    return type(optimizer).step(optimizer, *args, **kwargs)


_step_seen_by_schedulers._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
