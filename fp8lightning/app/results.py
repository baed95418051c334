"""Recording, logging and showing a run's results, in optimizer steps."""

import math
from typing import Any, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from tqdm import tqdm

from fp8lightning.plugins.monitor import FP8Monitor


class Results(Callback):
    """Sums stay on the device. They are read every `every_n_steps`, and after validation."""

    def __init__(
        self, monitor: FP8Monitor, sources: dict[str, float], every_n_steps: int, show_bar: bool
    ) -> None:
        """`sources` has the name and the weight of each validation loader."""
        self.monitor, self.sources = monitor, sources
        self.every_n_steps, self.show_bar = every_n_steps, show_bar
        self.speed: dict[str, float | None] = {"tokens_per_s": None, "peak_memory_bytes": None}
        self.curves: dict[str, list[tuple[int, float | None]]] = {"train_loss": [], "val_loss": []}
        self._bar: Any = None
        self._shown: dict[str, str] = {}
        self._step_loss: Tensor | float = 0.0
        self._validation: dict[int, tuple[Tensor | float, int]] = {}  # each loader's summed loss and targets

    def latest(self, name: str) -> float | None:
        return self.curves[name][-1][1] if self.curves[name] else None

    def summary(self, trainer: Trainer) -> dict[str, Any]:
        plugin = trainer.precision_plugin
        report = getattr(plugin, "report", None)
        return {
            "steps": trainer.global_step,
            **{name: self.latest(name) for name in self.curves},
            **self.speed,
            "backend": report.backend if report else "none",
            "fp8_layers": len(report.fp8_layers) if report else 0,
            "skipped_steps": int(getattr(plugin, "skipped_steps", 0)),
            "ranks": trainer.world_size,
        }

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves, "speed": self.speed}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curves, self.speed = state_dict["curves"], state_dict["speed"]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hidden = not (self.show_bar and trainer.is_global_zero)
        self._bar = tqdm(
            desc="Training", total=trainer.max_steps, initial=trainer.global_step, unit="step", disable=hidden
        )

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._step_loss = self._step_loss + outputs["share"].float()
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        step, loss, self._step_loss = trainer.global_step, self._step_loss, 0.0
        if step == trainer.max_steps:
            trainer.should_stop = True  # which has Lightning validate, whatever the interval
        if step == 1 or step % self.every_n_steps == 0 or trainer.should_stop:
            self._record(
                trainer, "train_loss", _sum(trainer, loss), lr=trainer.optimizers[0].param_groups[0]["lr"]
            )
        self._bar.update()

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loss, targets = self._validation.get(dataloader_idx, (0.0, 0))
        self._validation[dataloader_idx] = (
            loss + outputs.double() * batch["targets"],
            targets + batch["step_targets"],
        )

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sums, self._validation, names = self._validation, {}, list(self.sources)
        losses = {names[index]: _sum(trainer, loss) / count for index, (loss, count) in sums.items() if count}
        if losses and not trainer.sanity_checking:
            total = sum(self.sources[name] for name in losses)
            mean = sum(loss * (self.sources[name] / total) for name, loss in losses.items())
            self._record(trainer, "val_loss", mean)
            for name in filter(None, losses):
                self._record(trainer, f"val_loss/{name}", losses[name])

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()
        self.speed = {name: getattr(self.monitor, name) for name in self.speed}

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()

    def _record(self, trainer: Trainer, name: str, loss: float, **others: float) -> None:
        # JSON has no NaN.
        self.curves.setdefault(name, []).append((trainer.global_step, loss if math.isfinite(loss) else None))
        trainer.callback_metrics[name] = torch.tensor(loss)  # for a user's callbacks
        for logger in trainer.loggers:
            logger.log_metrics({name: loss, **others}, trainer.global_step)
        self._shown[name] = f"{loss:.4f}"
        self._bar.set_postfix(self._shown, refresh=False)


def _sum(trainer: Trainer, value: Tensor | float) -> float:
    return float(trainer.strategy.reduce(torch.as_tensor(value), reduce_op="sum"))
