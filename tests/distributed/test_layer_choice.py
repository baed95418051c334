"""Ranks move a layer out of FP8 together, and shards are all-gathered exactly for evaluation."""

from functools import partial

import pytest
import torch
from torch import nn

from fp8lightning import FP8FSDPStrategy, FP8Precision
from fp8lightning.backends.selection import HUGE_ROWS
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import (
    Llama,
    Steps,
    assert_same,
    fit,
    loader,
    rank,
    strategy_for,
    trainer_for,
    weights,
)


class Spiking(Steps):
    """Its head is registered first, and from step `since` on rank 1 alone has one huge row."""

    def __init__(self, since, manual):
        super().__init__()
        torch.manual_seed(0)
        self.since, self.automatic_optimization = since, not manual
        self.head, self.embed = nn.Linear(16, 3), nn.Embedding(17, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def loss(self, batch):
        x = self.layers[0](self.embed(batch.flatten()))
        if rank() == 1 and self.global_step >= self.since:
            x = torch.cat([x, torch.full((1, 16), -1e9)])
        return self.head(self.layers[2](self.layers[1](x)[: batch.numel()])).square().mean()

    def training_step(self, batch):
        loss = super().training_step(batch)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


def train_spiking(since, manual):
    results = []
    for strategy in ("ddp", *map(strategy_for, (0, 2, 3))):
        model, plugin = Spiking(since, manual), FP8Precision()
        fit(model, strategy, steps=7, plugins=[plugin])
        results.append((plugin.report.high_precision_layers, plugin.skipped_steps, weights(model)))
    return results


@pytest.mark.parametrize(("since", "manual", "skipped"), [(0, False, 0), (2, False, 2), (2, True, 2)])
def test_one_ranks_huge_row_moves_the_layer_on_all(since, manual, skipped):
    results = [result for each in on_ranks(2, train_spiking, since, manual) for result in each]
    for reasons, skipped_steps, trained in results:
        assert reasons == {"head": "output layer (keep_ends)", "layers.1": HUGE_ROWS}
        assert skipped_steps == skipped
        torch.testing.assert_close(trained, results[0][2], rtol=1e-4, atol=1e-5)


def read_a_weight_in_each_step():
    class Reading(Llama):
        def training_step(self, batch):
            self.seen.append(self.model.model.layers[0].mlp.up_proj.weight.detach().clone())
            return super().training_step(batch)

    model = Reading(partial(torch.optim.SGD, lr=0.0))
    model.seen, strategy = [], FP8FSDPStrategy(stage=2, blocks=[])
    fit(model, strategy, plugins=[FP8Precision()])
    return model.seen


def test_by_default_a_step_never_sees_rounded_weights():
    first, *later = on_ranks(2, read_a_weight_in_each_step)[0]
    assert_same(later, [first] * 2)


def validate_in_mid_training(stage):
    model = Llama()
    trainer = trainer_for(strategy_for(stage), plugins=[FP8Precision()], num_sanity_val_steps=0)
    trainer.fit(model, loader(3), loader(1))
    logged, plain = trainer.callback_metrics["loss"], Llama()
    plain.load_state_dict(weights(model))
    assert_same(weights(plain), weights(model))
    return logged.item(), plain.loss(next(iter(loader(1)))).item()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_validation_loss_of_a_sharded_model_is_the_exported_ones(stage):
    (logged, first), (_, second) = on_ranks(2, validate_in_mid_training, stage)
    assert logged == pytest.approx((first + second) / 2, rel=1e-6)
