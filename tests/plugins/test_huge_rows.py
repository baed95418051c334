"""A layer in which one scale would flush most rows moves to high precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.pytorch import Callback, LightningModule
from torch import nn

from fp8lightning import FP8FabricPrecision, FP8Precision
from fp8lightning.backends.selection import HUGE_ROWS
from tests.kernel_harness import kernel_device
from tests.models import Task, causal_lm, error, loader, mlp, padded_batch, regression_batches, trainer


class Pooling(LightningModule):
    """Max-pools sets of vectors. An empty set gives a row of -1e9, which the loss leaves out."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64))
        self.decode = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        self.losses = []

    def forward(self, x, mask):
        return self.decode(self.encode(x).masked_fill(~mask[..., None], -1e9).amax(1))[:, 0]

    def loss(self, batch):
        x, mask = batch
        target, live = x[..., 0].masked_fill(~mask, -9).amax(1), mask.any(1)
        return torch.where(live, self(x, mask) - target, 0).square().mean()

    def training_step(self, batch):
        self.losses.append((loss := self.loss(batch)).item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def sets(count, empty_from=0, empty=2):
    generator, batches = torch.Generator().manual_seed(0), []
    for step in range(count):
        mask = torch.ones(40, 3, dtype=torch.bool)
        mask[:empty] = step < empty_from
        batches.append((torch.randn(40, 3, 4, generator=generator), mask))
    return batches


def huge(plugin):
    return [name for name, reason in plugin.report.high_precision_layers.items() if reason == HUGE_ROWS]


@pytest.mark.parametrize(("backend", "empty"), [("native", 2), ("torchao", 2), ("native", 32)])
def test_masked_pooling_trains_like_fp32_and_loses_no_step(backend, empty, capsys):
    plain, batches, plugin = Pooling(), sets(80, empty=empty), FP8Precision(backend)
    module = copy.deepcopy(plain)
    trainer().fit(plain, loader(batches))
    trainer(plugin).fit(module, loader(batches))
    assert module.losses[0] == pytest.approx(plain.losses[0], rel=0.02)
    assert sum(module.losses[-20:]) < 2 * sum(plain.losses[-20:]) < 1
    assert huge(plugin) == ["decode.0"] and plugin.skipped_steps == 0
    assert capsys.readouterr().out.count(f"now in high precision, {HUGE_ROWS}: decode.0\n") == 1


def test_a_module_that_steps_past_the_plugin_is_watched_once_and_still_gives_way():
    class Raw(Pooling):
        def training_step(self, batch):
            self.loss(batch).backward()
            self.optimizers(use_pl_optimizer=False).step()

    module, plugin = Raw(), FP8Precision()
    module.automatic_optimization = False
    trainer(plugin).fit(module, loader(sets(5, empty_from=2)))
    assert not plugin.layer_choice.is_watching and huge(plugin) == ["decode.0"]


def test_a_nan_row_through_a_frozen_teacher_spoils_no_other():
    class Distilling(Task):
        def loss(self, batch):
            x = batch[0].index_fill(0, torch.tensor(0), torch.nan)
            with torch.no_grad():
                targets = self.teacher(x)
            assert targets.isfinite().all(1).tolist() == [False] + [True] * 31
            return super().loss((x[1:], targets[1:]))

    task = Distilling(mlp())
    task.teacher = mlp().requires_grad_(False)
    trainer(FP8Precision()).fit(task, loader(regression_batches(3)))
    assert len(task.losses) == 3


class Weights(Callback):
    """Whether each step changed them."""

    def on_train_start(self, trainer, module):
        self.last, self.moved = module.decode[0].weight.clone(), []

    def on_train_batch_end(self, trainer, module, *_):
        self.moved.append(not torch.equal(self.last, module.decode[0].weight))
        self.last = module.decode[0].weight.clone()


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "torchao"}, {"backend": "torchao", "scaling": "rowwise"}, {"fp8_optimizer": False}],
)
def test_later_huge_rows_cost_two_skipped_steps_and_no_wrong_one(options):
    plugin, weights = FP8Precision(**options), Weights()
    trainer(plugin, callbacks=[weights]).fit(Pooling(), loader(sets(7, empty_from=3)))
    assert weights.moved == [True] * 3 + [False] * 2 + [True] * 2
    assert huge(plugin) == ["decode.0"] and plugin.skipped_steps == 2


def test_through_the_kernels_too():
    plugin, weights = FP8Precision(), Weights()
    with kernel_device(compile=False, checks=False) as device:
        trainer(plugin, callbacks=[weights], accelerator=device).fit(Pooling(), loader(sets(4, empty_from=1)))
    assert weights.moved == [True, False, False, True] and huge(plugin) == ["decode.0"]


@pytest.mark.parametrize("through_fabric", [True, False])
def test_under_fabric_too(through_fabric):
    module, plugin = Pooling(), FP8FabricPrecision()
    fabric = Fabric(accelerator="cpu", devices=1, plugins=[plugin])
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    for x, mask in sets(6, empty_from=2):
        fabric.backward((model if through_fabric else module)(x, mask)[mask.any(1)].square().mean())
        optimizer.step()
        optimizer.zero_grad()
    assert huge(plugin) == ["decode.0"] and plugin.skipped_steps == 2


def test_huge_rows_of_a_gradient_count_too():
    class Normalizing(Pooling):
        def loss(self, batch):
            hidden = self.encode[0](batch[0][:, 0]) * batch[1][:, :1]  # an empty set's row is zero
            return F.normalize(self.encode[2](hidden), dim=1).matmul(self.decode[2].weight.T).sum()

    plain, plugin = Normalizing(), FP8Precision(fp8_optimizer=False)
    plain.encode[2].bias = None
    trainer(plugin).fit(plain, loader(sets(3)))
    assert huge(plugin) == ["encode.2"] and plugin.skipped_steps == 1


def test_a_fused_half_with_huge_rows_gives_way_and_the_others_stay():
    task, plugin = Task(causal_lm()), FP8Precision()
    mlp = task.model.model.layers[0].mlp
    mlp.up_proj.weight.data[0] *= 1e7
    mlp.down_proj.weight.data[:, 0] /= 1e7
    plain, batch = copy.deepcopy(task), padded_batch()
    task.lr = 0.0
    trainer(plugin).fit(task, loader([batch] * 5))
    assert set(huge(plugin)) >= {f"model.model.layers.0.mlp.{name}_proj" for name in ("gate", "up")}
    assert list(plugin.report.modules.values()).count("fused") == 3
    assert error(*(each.model(batch["input_ids"]).logits for each in (task, plain))) < 0.2


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_a_resumed_run_decides_as_an_unbroken_one(steps, tmp_path):
    start, batches, path = Pooling(), sets(7, empty_from=2), tmp_path / "step.ckpt"
    unbroken, resumed, first = copy.deepcopy(start), Pooling(), trainer(FP8Precision())
    trainer(FP8Precision()).fit(unbroken, loader(batches))
    first.fit(start, loader(batches[:steps]))
    first.save_checkpoint(path)
    plugin = FP8Precision()
    trainer(plugin, max_epochs=2).fit(resumed, loader(batches[steps:]), ckpt_path=path, weights_only=True)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert huge(plugin) == ["decode.0"]
