"""Evaluation is exact, and inside `training_step` a layer's precision never varies."""

import copy

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8lightning import FP8FabricPrecision, FP8Precision, convert, revert
from tests.models import Task, causal_lm, error, loader, mlp, padded_batch, regression_batches, trainer


def exported(model):
    model = copy.deepcopy(model)
    revert(model)
    return model


class Predicting(Task):
    def predict_step(self, batch, index):
        with torch.set_grad_enabled(index == 1):  # as for a saliency map
            return self.model(batch)


@pytest.mark.parametrize("backend", ["native", "torchao"])
@pytest.mark.parametrize("bad", [999999.0, torch.nan])
def test_one_row_does_not_change_the_predictions_of_others(backend, bad):
    task, x, run = (
        Predicting(mlp()),
        torch.randn(256, 24),
        trainer(FP8Precision(backend), inference_mode=False),
    )
    run.fit(task, loader(regression_batches(2)))
    spoilt = x.clone()
    spoilt[0, 0] = bad
    for prediction in run.predict(task, loader([spoilt] * 2)):
        assert torch.equal(prediction[1:], exported(task.model)(x)[1:])


@pytest.mark.parametrize("keep_ends", [True, False])
def test_the_validation_loss_is_the_exported_models_unless_fp8_is_asked_for(keep_ends):
    task, batches = Task(causal_lm()), [padded_batch()]
    expected = task.loss(batches[0]).item()
    for fp8_eval in (False, True):
        run = trainer(FP8Precision(keep_ends=keep_ends, fp8_eval=fp8_eval))
        for evaluate in (run.validate, run.test):
            loss = evaluate(task, loader(batches), verbose=False)[0]["loss"]
            assert (loss == pytest.approx(expected, rel=1e-6)) != fp8_eval


def test_a_forward_without_gradients_is_exact_in_a_callback_after_the_fit_and_in_a_copy():
    def assert_exact(model):
        with torch.no_grad():
            assert torch.equal(model(ids).logits, exported(model)(ids).logits)

    class Sampling(Callback):
        def on_train_batch_end(self, trainer, task, *_):
            assert_exact(task.model)

    task, ids = Task(causal_lm()), padded_batch()["input_ids"]
    trainer(FP8Precision(), callbacks=[Sampling()]).fit(task, loader([padded_batch()] * 2))
    assert_exact(task.model)
    assert_exact(copy.deepcopy(task.model))
    assert error(task.model(ids).logits, exported(task.model)(ids).logits) > 0.005


@pytest.mark.parametrize("copied", ["before", "after"])
def test_a_reference_model_agrees_with_the_trained_one(copied):
    class Preference(Task):
        def on_train_start(self):
            if copied == "after":
                self.reference = copy.deepcopy(self.model).eval().requires_grad_(False)

        def training_step(self, batch, index):
            with torch.no_grad():
                self.outputs = [self.reference(batch[0])]
            self.outputs += [self.model(batch[0]), exported(self.model)(batch[0])]
            assert torch.equal(*self.outputs[:2]) and error(*self.outputs[1:]) > 0.005
            return (self.outputs[1] - self.outputs[0] - batch[1]).square().mean()

    task = Preference(mlp(), lr=0.0)
    task.reference = copy.deepcopy(task.model).eval().requires_grad_(False)
    trainer(FP8Precision()).fit(task, loader(regression_batches(3)))
    assert len(task.outputs) == 3


def test_in_a_bare_loop_reentrant_checkpointing_is_training_and_no_grad_is_not():
    model, x = mlp(), torch.randn(9, 24, requires_grad=True)
    conversion, expected = convert(model), exported(model)(x)
    assert torch.equal(checkpoint(model, x, use_reentrant=True), model(x))
    with conversion.forward_context(), torch.no_grad():
        assert torch.equal(model(x), expected)
        assert torch.equal(checkpoint(model.eval(), x, use_reentrant=True), expected)


def test_after_the_fit_a_model_in_eval_mode_is_exact_and_so_is_its_export():
    task, x = Task(mlp()), torch.randn(9, 24)
    trainer(FP8Precision()).fit(task, loader(regression_batches(2)))
    expected = exported(task.model)(x)
    assert torch.equal(torch.export.export(task.model, (x,)).module()(x), expected)
    task.freeze()
    assert torch.equal(task.model(x), expected)


def test_under_fabric_a_call_without_gradients_is_exact():
    plain, x = mlp(), torch.randn(9, 24)
    model = Fabric(accelerator="cpu", devices=1, plugins=[FP8FabricPrecision()]).setup(copy.deepcopy(plain))
    with torch.no_grad():
        assert torch.equal(model(x), plain(x))
    assert error(model(x), plain(x)) > 0.005


def test_by_default_a_write_through_data_between_two_passes_is_seen():
    class Noisy(Task):
        def training_step(self, batch, index):
            self.loss(batch)
            self.model[2].weight.data.add_(torch.randn(64, 64))
            loss = self.loss(batch)
            self.losses = [loss, nn.functional.mse_loss(copy.deepcopy(self.model)(batch[0]), batch[1])]
            return loss

    task = Noisy(mlp())
    trainer(FP8Precision(), accumulate_grad_batches=2).fit(task, loader(regression_batches(4)))
    assert task.losses[0] == task.losses[1]
