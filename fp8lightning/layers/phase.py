"""Whether a converted layer runs in FP8 at this moment.

All rows of an FP8 matrix share a scale, so one example can change another's result. Evaluation therefore runs
in high precision, and gives what the exported model gives.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Phase = Literal["training", "evaluation"]


class _Now:
    """One for the process: a GPU's backward pass has its own threads, and a copy its own conversion."""

    phase: Phase | None = None


@contextmanager
def in_phase(phase: Phase) -> Iterator[None]:
    """In "training" neither a module's mode nor grad mode matters, so a reference model agrees with ours."""
    before, _Now.phase = _Now.phase, phase
    try:
        yield
    finally:
        _Now.phase = before


def is_in_phase() -> bool:
    """Whether a plugin runs this step."""
    return _Now.phase is not None


def is_training(in_train_mode: bool) -> bool:
    """Outside any phase, as in a bare loop, training is a pass in train mode that will have gradients."""
    if _Now.phase is not None:
        return _Now.phase == "training"
    if not in_train_mode or torch.compiler.is_exporting():
        return False
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    # Reentrant checkpointing runs its first pass inside an autograd function, where both grad modes are off.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
