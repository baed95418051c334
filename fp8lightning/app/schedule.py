"""A run's length, its micro-batches and its learning rate."""

import math

from fp8lightning.app.settings import ScheduleSettings, Settings


def accumulation(settings: Settings, ranks: int) -> int:
    """Micro-batches in one optimizer step."""
    needed = math.ceil(settings.data.batch_size / (ranks * settings.data.micro_batch_size))
    return settings.trainer["accumulate_grad_batches"] or needed


def total_steps(settings: Settings, sequences: int) -> int:
    steps, epochs = settings.trainer["max_steps"], settings.trainer["max_epochs"]
    by_epochs = epochs and math.ceil(epochs * sequences / settings.data.batch_size)
    return min(filter(None, (steps, by_epochs)))


def lr_factor(schedule: ScheduleSettings, step: int, steps: int) -> float:
    """The share of optimizer.lr at `step`, counted from 0. It has no state, so nothing to resume."""
    if step < schedule.warmup_steps:
        return (step + 1) / schedule.warmup_steps
    progress = (step - schedule.warmup_steps) / max(1, steps - 1 - schedule.warmup_steps)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}
    return schedule.final_lr_ratio + (1 - schedule.final_lr_ratio) * left[schedule.decay]
