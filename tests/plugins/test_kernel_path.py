"""A whole fit through the kernels, as train.py runs it on a GPU."""

import copy

import pytest
import torch

from fp8lightning import FP8Precision
from tests.kernel_harness import kernel_device
from tests.models import Task, causal_lm, error, loader, padded_batch, trainer


def test_kernels_train_like_the_definitions_and_skip_a_bad_step():
    class Spoilt(Task):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * (torch.inf if index == 2 else 1)

    start = Spoilt(causal_lm(num_hidden_layers=1, tie_word_embeddings=True).bfloat16(), lr=3e-3)
    batches = [padded_batch(2, 16)] * 6

    def fit(device):
        task, plugin = copy.deepcopy(start), FP8Precision()
        options = {"strategy": "fp8_fsdp", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        trainer(plugin, accelerator=device, **options).fit(task, loader(batches))
        assert plugin.skipped_steps == 1 and task.losses[0] > task.losses[2] == pytest.approx(
            task.losses[4], 1e-3
        )
        return task.losses, [
            p.float() - q for p, q in zip(task.parameters(), start.parameters(), strict=True)
        ]

    expected_losses, expected_update = fit("cpu")
    with kernel_device() as device:
        losses, update = fit(device)
    assert losses == pytest.approx(expected_losses, rel=5e-3)
    assert error(update, expected_update) < 0.3  # Adam's first steps are signs, which any rounding can flip
