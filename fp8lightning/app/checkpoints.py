"""Saving checkpoints: at an interval, at the end, and when the job is told to stop."""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any, override

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.settings import Settings
from fp8lightning.app.signals import STOPPED_STATUS, handling
from fp8lightning.distributed import atomic


class Checkpoints(Callback):
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings.checkpoint
        self.enabled = settings.trainer["enable_checkpointing"]
        self._handlers = ExitStack()
        self._told_to_stop = False
        self._host_group: Any = None
        self._saved_step = 0

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Under torchrun each rank has put its own clock's time in the default output_dir.
        self.folder = RunFolder(trainer.strategy.broadcast(str(self.folder.path)))
        # Lightning's handling of SIGTERM runs a collective inside the signal handler, saves nothing, and
        # reads a flag back from the GPU before every micro-batch. This callback takes its place.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        if trainer.world_size > 1:
            self._host_group = dist.new_group(backend="gloo")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step
        if trainer.is_global_zero:  # what a kill left half saved, or half removed
            for draft in self.folder.checkpoints.glob(atomic.draft_of(Path("step-*.ckpt")).name):
                atomic.delete(draft)
        self._handlers.enter_context(
            handling([signal.SIGTERM], lambda *_: setattr(self, "_told_to_stop", True))
        )

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # The start of a step is the one moment when the step before it, and its validation, are both over.
        if batch_idx == 0 or batch_idx % trainer.accumulate_grad_batches:
            return
        if batch_idx == trainer.accumulate_grad_batches and trainer.is_global_zero:
            self.folder.mark_trained()
        stop = self._any_rank_told_to_stop()
        interval = self.settings.every_n_steps
        if stop or (interval and trainer.global_step % interval == 0):
            self._save(trainer)
        if stop:
            raise SystemExit(STOPPED_STATUS)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.folder.mark_trained()
        self._save(trainer)
        self._handlers.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._handlers.close()

    def _any_rank_told_to_stop(self) -> bool:
        if self._host_group is None:
            return self._told_to_stop
        flag = torch.tensor(int(self._told_to_stop), device="cpu")
        dist.all_reduce(flag, group=self._host_group)
        return bool(flag)

    def _save(self, trainer: Trainer) -> None:
        if not self.enabled or trainer.global_step == self._saved_step:
            return
        trainer.save_checkpoint(self.folder.checkpoint_for(trainer.global_step))
        self._saved_step = trainer.global_step
        if trainer.is_global_zero:
            for old in self.folder.saved_checkpoints()[: -self.settings.keep]:
                atomic.remove(old)
