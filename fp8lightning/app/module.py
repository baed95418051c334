"""The LightningModule: a Hugging Face causal model, its loss and its batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, override

import numpy as np
import torch
from hydra.utils import instantiate
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from transformers import PreTrainedConfig, masking_utils

from fp8lightning.app.data.batches import Batch, Batches, Packing
from fp8lightning.app.data.prepare import Data
from fp8lightning.app.model import build_model
from fp8lightning.app.packed_attention import use_packed_attention
from fp8lightning.app.schedule import lr_factor
from fp8lightning.app.settings import Settings
from fp8lightning.plugins.throughput import FlopEstimate


def mean_loss(model: Any, batch: Batch) -> Tensor:
    """The mean over one micro-batch's targets."""
    others = batch.get("packed", {})
    # Attention needs no mask and is faster with none, but the balancing loss of experts must skip padding.
    if "attention_mask" in batch and getattr(model.config.get_text_config(), "output_router_logits", False):
        others = {"attention_mask": batch["attention_mask"]}
    with _one_sequence_per_row():
        return model(input_ids=batch["input_ids"], labels=batch["labels"], use_cache=False, **others).loss


@contextmanager
def _one_sequence_per_row() -> Iterator[None]:
    """Skip transformers' search for restarts in the position ids, which is a host sync.

    Ours restart only under packed attention, which needs no mask. No argument of the model skips the search:
    an attention mask of ones is also read back, to choose SDPA's causal path, and a mask of four dimensions
    rules that path out.
    """
    search = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search


def build_optimizer(settings: Settings, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter.ndim >= 2]},
        {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
    ]
    make = instantiate(settings.optimizer, _partial_=True, _convert_="all")
    return make([group for group in groups if group["params"]])


class LanguageModel(LightningModule):
    """A run is one Lightning epoch, which holds the steps that are left."""

    def __init__(
        self,
        settings: Settings,
        config: PreTrainedConfig,
        data: Data,
        dtype: torch.dtype,
        packing: Packing | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.config, self.data, self.weight_dtype = settings, config, data, dtype
        self.packing = packing
        self.model: Any = None

    @override
    def configure_model(self) -> None:
        if self.model is None:
            device = "meta" if self.settings.model.meta_init else self.trainer.strategy.root_device
            self.model = build_model(self.settings, self.config, self.weight_dtype, device)
            if self.packing:
                use_packed_attention(self.model)

    def flops_per_token(self, batch: Batch) -> float:
        """For packed batches, in which a token attends to its own example and not to its row."""
        lengths = batch["packed"]["packed_lengths"]
        length = round(sum(n * n for n in lengths) / sum(lengths))
        return self._flops(torch.empty(1, length, dtype=torch.int64, device="meta"))

    @cached_property
    def _flops(self) -> FlopEstimate:
        return FlopEstimate(self)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.settings, list(self.parameters()))

    @override
    def train_dataloader(self) -> Batches:
        return Batches(
            self.data.training,
            range(self.global_step, self.trainer.max_steps),
            self.settings.data.batch_size,
            self.settings.data.seq_len,
            rank=self.global_rank,
            ranks=self.trainer.world_size,
            accumulate=self.trainer.accumulate_grad_batches,
            seed=self.settings.seed,
            epochs=self.settings.trainer["max_epochs"],
            device=self.device,
            packing=self.packing,
        )

    @override
    def val_dataloader(self) -> list[Batches]:
        """One for each source."""
        data, ranks = self.settings.data, self.trainer.world_size
        size = ranks * -(-data.batch_size // (ranks * self.trainer.accumulate_grad_batches))
        return [
            Batches(
                part.validation,
                range(-(-len(part.validation) // size)),
                size,
                data.seq_len,
                self.global_rank,
                ranks,
                epochs=1,
                device=self.device,
                packing=self.packing,
            )
            for part in self.data.validated
        ]

    @override
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        part = batch_idx % self.trainer.accumulate_grad_batches
        self._seed_dropout([self.settings.seed, self.global_step, part, self.global_rank])
        factor = lr_factor(self.settings.schedule, self.global_step, self.trainer.max_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.settings.optimizer["lr"] * factor

    def _seed_dropout(self, place: list[int]) -> None:
        """Randomness follows from the place in the run, so a checkpoint needs no generator's state."""
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @override
    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        share = mean_loss(self.model, batch) * (batch["targets"] / max(1, batch["step_targets"]))
        # The shares add up to the mean over the step's targets. Lightning divides by the number of
        # micro-batches, and the strategy by the number of ranks.
        loss = share * (self.trainer.accumulate_grad_batches * self.trainer.world_size)
        return {"loss": loss, "share": share.detach()}

    @override
    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return mean_loss(self.model, batch)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning's counters are in micro-batches, whose number changes with the ranks, and its restart
        # logic repeats or skips some. Start a new epoch at the saved step instead.
        checkpoint.pop("loops", None)
        loop, step = self.trainer.fit_loop.epoch_loop, checkpoint["global_step"]
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.batch_progress.total.ready = step * self.trainer.accumulate_grad_batches
        loop._batches_that_stepped = step
