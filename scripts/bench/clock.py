"""Timing optimizer steps, the same way for every stack."""

import argparse
import re
import statistics
import time
from collections import Counter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.profiler import DeviceType, ProfilerActivity, profile

from fp8lightning.plugins.throughput import peak_memory

# A kernel is of the first kind that matches its name.
_KINDS = {
    "attention": "sdpa|cudnn|flash_(fwd|bwd|attention)|fmha",
    "matmul": "gemm|nvjet|cutlass|xmma|aten::(_scaled_)?(b|add)?mm",
    "optimizer": "adam",
    "other": "",
}


class Clock:
    """Call `start` once, and `tick` after each of `steps` steps."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.device = torch.device("cpu") if options.toy else torch.device("cuda", 0)
        # A compiled peer compiles again when the length first changes, and needs longer to settle.
        self.untimed = 4 if options.padded else 2
        self.timed = options.steps
        self.steps = self.untimed + self.timed + options.split
        self.seconds: list[float] = []
        self.tokens: list[int] = []
        self.loss = float("nan")
        self.peak_bytes = 0
        activity = ProfilerActivity.CPU if options.toy else ProfilerActivity.CUDA
        self._profile = profile(activities=[activity]) if options.split else None

    def start(self) -> None:
        self._started = self._now()

    def tick(self, tokens: int, loss: torch.Tensor | float) -> None:
        self.seconds.append(self._now() - self._started)
        self.tokens.append(tokens)
        done = len(self.seconds)
        if done == self.untimed and self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if done == self.untimed + self.timed:
            self.loss, self.peak_bytes = float(loss), peak_memory(self.device)
            if self._profile:
                self._profile.start()
        elif self._profile and done == self.steps:
            self._profile.stop()
        self.start()

    def results(self) -> dict[str, Any]:
        timed = range(self.untimed, self.untimed + self.timed)
        step_ms = 1e3 * statistics.median(self.seconds[step] for step in timed)
        results = {
            "gpu": "cpu" if self.device.type == "cpu" else torch.cuda.get_device_name(),
            "tokens_per_s": round(
                statistics.median(self.tokens[step] / self.seconds[step] for step in timed)
            ),
            "peak_gib": round(self.peak_bytes / 2**30, 2),
            "first_step_s": round(self.seconds[0], 1),
            "loss": round(self.loss, 4),
            "step_ms": round(step_ms, 3),
        }
        return results | (self._split(self._profile, step_ms) if self._profile else {})

    def _split(self, trace: profile, step_ms: float) -> dict[str, Any]:
        kernels: Counter[str] = Counter()
        for event in trace.key_averages():
            if self.device.type == "cpu":
                kernels[event.key] += event.self_cpu_time_total / 1e3
            elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                kernels[event.key] += event.self_device_time_total / 1e3
        split = dict.fromkeys(_KINDS, 0.0)
        for name, ms in kernels.items():
            split[
                next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE))
            ] += ms
        split["idle"] = max(0.0, step_ms - sum(split.values()))
        return {
            "split_ms": {kind: round(ms, 2) for kind, ms in split.items()},
            "kernels_ms": [[name[:110], round(ms, 2)] for name, ms in kernels.most_common(40)],
        }

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()


class Ticker(Callback):
    """Drives a clock from a Trainer."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.tokens, self.loss = clock, 0, 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.clock.start()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.tokens += batch["tokens"]
        self.loss = self.loss + outputs["loss"]  # which Lightning has divided by the number of micro-batches
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            self.clock.tick(self.tokens, self.loss)
            self.tokens, self.loss = 0, 0.0

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if skipped := getattr(trainer.precision_plugin, "skipped_steps", 0):
            raise FloatingPointError(
                f"{skipped} steps had non-finite gradients, so the timing does not count."
            )
