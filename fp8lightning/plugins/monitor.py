"""FP8Monitor: throughput and numerical health, for any LightningModule and any logger."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from fp8lightning.distributed.norm import global_norm, gradients_of
from fp8lightning.ops.observers import observing
from fp8lightning.plugins import cast_health, throughput

PICTURE = "fp8_layers.png"
_EARLY_LOOK = 100  # so that a short run gets layer statistics too


@dataclass
class _Window:
    """What one rank did between two reports. Tensors stay on the device until then."""

    tokens: Any = 0
    flops: Any = 0.0
    losses: list[Tensor] = field(default_factory=list)


class FP8Monitor(Callback):
    """Logs speed, memory, loss, gradient norm and skipped steps, and what each layer's casts lose.

    Args:
        every_n_steps: Optimizer steps between reports. The default is the Trainer's `log_every_n_steps`.
        layers_every_n_steps: Optimizer steps between layer statistics, which are also taken at step 100.
            0 turns them off.
        count_tokens: The tokens in one rank's batch, as an int or a scalar tensor.
        flops_per_token: Forward and backward, as a number or a function of the batch. The default is
            estimated from the model's weights and attention.
        peak_flops: One device's FLOP/s, for the utilization. The default is a known GPU's for bf16.

    Attributes:
        tokens_per_s: Of all ranks together, without the first step, validation and reports.
        peak_memory_bytes: Of the rank that took most.
        layers: The latest layer statistics.
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        layers_every_n_steps: int = 1000,
        # Not `int | Tensor`: LightningCLI takes a callable that returns a class for a factory of it.
        count_tokens: Callable[[Any], Any] = throughput.count_tokens,
        flops_per_token: float | Callable[[Any], float] | None = None,
        peak_flops: float | None = None,
    ) -> None:
        if (every_n_steps is not None and every_n_steps < 1) or layers_every_n_steps < 0:
            raise ValueError(
                f"FP8Monitor needs every_n_steps of 1 or more and layers_every_n_steps of 0 (off) or more, "
                f"not {every_n_steps} and {layers_every_n_steps}."
            )
        self.every_n_steps, self.layers_every_n_steps = every_n_steps, layers_every_n_steps
        self.count_tokens, self.flops_per_token, self.peak_flops = count_tokens, flops_per_token, peak_flops
        self.tokens_per_s: float | None = None
        self.peak_memory_bytes: int | None = None
        self.layers: list[cast_health.CastHealth] = []
        self._observing = ExitStack()
        self._recorder: cast_health.CastRecorder | None = None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        device = trainer.strategy.root_device
        self._flops = self.flops_per_token or throughput.FlopEstimate(pl_module)
        self._peak_flops = self.peak_flops or throughput.peak_flops(device)
        self._interval = self.every_n_steps or trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        self._step = self._first_step = self._reported = trainer.global_step
        self._window, self._tokens, self._seconds = _Window(), 0.0, 0.0
        self._grad_norm: Tensor | None = None
        self._recorder = None
        self._stopwatch = throughput.Stopwatch(device)
        self._stopwatch.start()

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The first micro-batch of a step, because later ones reuse the cast of the weights.
        if self._recorder is None and self._layers_are_due(trainer):
            self._recorder = cast_health.CastRecorder()
            self._observing.enter_context(observing(self._recorder))

    @override
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not hasattr(trainer.precision_plugin, "grad_norm") and self._report_is_due(
            trainer.global_step + 1
        ):
            self._grad_norm = global_norm(gradients_of(optimizer))

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._observing.close()
        tokens, window = self.count_tokens(batch), self._window
        window.tokens = window.tokens + tokens
        flops = self._flops(batch) if callable(self._flops) else self._flops
        window.flops = window.flops + tokens * float(flops)
        if isinstance(loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs, Tensor):
            window.losses.append(loss.detach())
        if trainer.global_step == self._step:
            return
        if self._recorder is not None or self._report_is_due(trainer.global_step):
            self._report(trainer, pl_module)
        self._step = trainer.global_step

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._stopwatch.stop()

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._stopwatch.start()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._step > self._reported:
            self._report(trainer, pl_module)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._observing.close()

    def _report_is_due(self, step: int) -> bool:
        """The first step gets a report of its own, because it compiles kernels."""
        return self._step == self._first_step or step // self._interval > self._step // self._interval

    def _layers_are_due(self, trainer: Trainer) -> bool:
        # With several optimizers, one batch may take as many steps.
        steps = range(self._step + 1, self._step + 1 + max(1, len(trainer.optimizers)))
        every = self.layers_every_n_steps
        return every > 0 and any(step % every == 0 or step == min(_EARLY_LOOK, every) for step in steps)

    def _report(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stopwatch.stop()
        metrics = self._measure(trainer, pl_module)
        plugin = trainer.precision_plugin
        if (grad_norm := getattr(plugin, "grad_norm", self._grad_norm)) is not None:
            metrics["health/grad_norm"] = float(grad_norm)
        if hasattr(plugin, "skipped_steps"):
            metrics["health/skipped_steps"] = plugin.skipped_steps
        if self._recorder is not None:
            metrics |= self._report_layers(trainer, self._recorder)
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        self._recorder, self._grad_norm, self._reported = None, None, trainer.global_step
        self._stopwatch.start()

    def _measure(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, float]:
        window, seconds = self._window, self._stopwatch.seconds
        self._window, self._stopwatch.seconds = _Window(), 0.0
        loss = sum(loss.float().mean() for loss in window.losses)
        memory = throughput.peak_memory(trainer.strategy.root_device)
        mine = [float(x) for x in (window.tokens, window.flops, loss, len(window.losses), seconds, memory)]
        ranks = torch.tensor(_from_all_ranks(trainer, mine), dtype=torch.float64)
        tokens, flops, loss, batches = ranks[:, :4].sum(0).tolist()
        seconds, memory = ranks[:, 4:].amax(0).tolist()

        if self._reported > self._first_step:
            self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        self.tokens_per_s = self._tokens / self._seconds if self._seconds else tokens / seconds
        self.peak_memory_bytes = int(memory)
        metrics = {"memory/peak_bytes": float(memory)}
        if tokens:
            metrics["throughput/tokens_per_s"] = tokens / seconds
        else:
            rank_zero_warn("FP8Monitor finds no tokens in these batches: give it count_tokens=.")
        if flops:
            metrics["throughput/model_tflops"] = flops / seconds / len(ranks) / 1e12
            if self._peak_flops:
                metrics["throughput/mfu"] = flops / seconds / len(ranks) / self._peak_flops
        if batches:  # Lightning has divided the loss by the number of micro-batches
            divisor = trainer.accumulate_grad_batches if pl_module.automatic_optimization else 1
            metrics["health/loss"] = loss / batches * divisor
        return metrics

    def _report_layers(self, trainer: Trainer, recorder: cast_health.CastRecorder) -> dict[str, float]:
        rows = self.layers = cast_health.summarize(_from_all_ranks(trainer, recorder.sums()))
        if not rows:
            report = getattr(trainer.precision_plugin, "report", None)
            if report is not None and report.fp8_layers:
                rank_zero_warn(
                    f"FP8Monitor saw no cast to FP8 in step {trainer.global_step}: no FP8 layer ran, or it "
                    "does not know their scaling scheme. layers_every_n_steps=0 turns layer statistics off."
                )
            return {}
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                convert = cast_health.as_wandb if isinstance(logger, WandbLogger) else cast_health.as_scalars
                logger.log_metrics(convert(rows), step=trainer.global_step)
            if not any(isinstance(logger, WandbLogger) for logger in trainer.loggers):
                cast_health.draw(rows, trainer.global_step, Path(trainer.default_root_dir) / PICTURE)
        return cast_health.worst(rows)


def _from_all_ranks[T](trainer: Trainer, mine: T) -> list[T]:
    ranks = [mine] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(ranks, mine)
    return ranks
