import copy
import pickle
from collections import Counter

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

from fp8lightning import FP8Adam, FP8AdamW, FP8Precision
from fp8lightning.layers.linear import FP8Linear
from fp8lightning.ops.observers import observing
from tests.models import Task, causal_lm, error, loader, mlp, padded_batch, regression_batches, trainer


def weights(task):
    return [p.detach().clone() for p in task.parameters()]


def update(task, batches, *plugins, **options):
    """How far a copy of the task moves."""
    trained = copy.deepcopy(task)
    trainer(*plugins, **options).fit(trained, loader(batches))
    return [after.float() - before for after, before in zip(weights(trained), weights(task), strict=True)]


def test_one_line_gives_fp8_layers_and_state_and_one_report_in_any_order_of_calls(capsys):
    task, data, plugin = Task(mlp()), loader(regression_batches(20)), FP8Precision()
    run = trainer(plugin)
    before = run.validate(task, data, verbose=False)[0]["loss"]
    run.predict(task, data)
    run.fit(task, data, data)
    assert run.test(task, data, verbose=False)[0]["loss"] < before / 2
    assert plugin.report.fp8_layers == ["model.2", "model.4"] and isinstance(task.model[2], FP8Linear)
    assert run.optimizers[0].state[task.model[2].weight]["rms"].dtype == torch.float8_e4m3fn
    printed = capsys.readouterr().out
    assert printed.count("native back end") == 1 and "output layer (keep_ends):\n    model.6" in printed
    assert printed.count("AdamW has FP8 state") == 1


def test_a_head_replaced_between_fits_is_seen():
    task, data, plugin = Task(mlp()), loader(regression_batches(2)), FP8Precision()
    trainer(plugin).fit(task, data)
    task.model.append(nn.Linear(8, 8))
    trainer(plugin).fit(task, data)
    assert plugin.report.fp8_layers == ["model.2", "model.4", "model.6"]


def test_a_layer_that_is_never_called_is_named(capsys):
    task = Task(mlp())
    task.spare = nn.Linear(4, 4)
    trainer(FP8Precision(keep_ends=False)).fit(task, loader(regression_batches(2)))
    assert capsys.readouterr().out.count("not called in the first step: spare\n") == 1


@pytest.mark.parametrize("strategy", ["auto", "fp8_fsdp"])
def test_a_model_built_in_configure_model_even_on_the_meta_device(strategy):
    class Late(Task):
        def configure_model(self):
            if self.model is None:
                with torch.device("cpu" if strategy == "auto" else "meta"):
                    self.model = causal_lm()

    task, plugin = Late(None), FP8Precision(weight_dtype="bf16")
    trainer(plugin, strategy=strategy).fit(task, loader([padded_batch()] * 8))
    assert len(plugin.report.fp8_layers) == 14 and task.losses[-1] < task.losses[0] - 1


@pytest.mark.parametrize(("kind", "twin"), [(torch.optim.Adam, FP8Adam), (torch.optim.AdamW, FP8AdamW)])
def test_schedulers_drive_the_fp8_twin(kind, twin):
    class Scheduled(Task):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step < 2)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    task, batches = Scheduled(mlp(), kind), regression_batches(5)
    torch.testing.assert_close(
        update(task, batches, FP8Precision()), update(task, batches[:2], FP8Precision())
    )
    run = trainer(FP8Precision())
    run.fit(task, loader(batches))
    assert type(run.optimizers[0]) is twin


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.LBFGS])
def test_another_optimizer_is_left_alone_and_reported(kind, capsys):
    task, batches = Task(mlp(), kind), regression_batches(3)
    torch.testing.assert_close(update(task, batches, FP8Precision(exclude="*")), update(task, batches))
    assert f"{kind.__name__} keeps its own state: it is not a plain" in capsys.readouterr().out


def test_another_optimizer_keeps_small_updates_of_bf16_weights():
    task = Task(mlp().bfloat16().float(), torch.optim.SGD, lr=1e-3)
    task.model[2].bias.data.fill_(1.5)  # bf16 steps by 0.008 here
    task.loss = lambda batch: task.model[2].bias.float().sum()
    trainer(FP8Precision(weight_dtype="bf16")).fit(task, loader(regression_batches(32)))
    assert task.model[2].bias.eq(1.46875).all()


def adam_like_sgd(params, lr):
    """With a huge eps, Adam's step is proportional to the gradient, and so shows its size."""
    return torch.optim.AdamW(params, lr=lr * 1e3, betas=(0.0, 0.0), eps=1e3, weight_decay=0.0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, adam_like_sgd])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("dtypes", [{}, {"compute_dtype": "fp16"}, {"weight_dtype": "fp16"}])
def test_accumulation_clipping_and_loss_scaling_give_lightnings_update(kind, algorithm, dtypes):
    task, batches = Task(mlp().half().float(), kind, lr=5.0), regression_batches(4)
    options = {"gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    options["gradient_clip_val"] = 0.05 if algorithm == "norm" else 0.002
    plugin = FP8Precision(exclude="*", **dtypes)
    assert error(update(task, batches, plugin, **options), update(task, batches, **options)) < 0.02
    assert plugin.grad_norm > 0.1 and plugin.skipped_steps == 0


def test_a_users_clipping_hook_sees_clipped_unscaled_gradients():
    norms = []

    class Clipping(Task):
        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, 0.01, "norm")
            norms.append(nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())

    update(Clipping(mlp()), regression_batches(2), FP8Precision(compute_dtype="fp16"))
    assert norms == pytest.approx([0.01] * 2, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
def test_compute_dtype_and_an_input_that_stays_as_it_is(dtype):
    seen = []

    class Watching(Task):
        def loss(self, batch):
            seen.append((batch[2].item(), self.model(batch[0]).dtype))
            return super().loss(batch)

    task, (batch,) = Watching(mlp(), torch.optim.SGD), regression_batches(1)
    batches = [(*batch, torch.tensor(999.0))]
    assert error(update(task, batches, FP8Precision(compute_dtype=dtype)), update(task, batches)) < 0.15
    assert seen[0] == (999.0, dtype or torch.float32)


def test_fp16_keeps_tiny_gradients_and_backs_off_from_huge_ones():
    class Weighted(Task):
        def loss(self, batch):
            return super().loss(batch) * self.factor

    task, batches = Weighted(mlp(), torch.optim.SGD, lr=1e4), regression_batches(8)
    task.factor = 1e-6
    assert error(update(task, batches, FP8Precision(compute_dtype="fp16")), update(task, batches)) < 0.15
    task.factor, task.lr, plugin = 500, 1e-5, FP8Precision(compute_dtype="fp16")
    assert torch.cat([u.flatten() for u in update(task, batches, plugin)]).abs().max() > 0
    assert 0 < plugin.skipped_steps < 8
    assert plugin.state_dict()["loss_scale"] == 2.0 ** (16 - plugin.skipped_steps)


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_manual_optimization_with_two_optimizers_on_one_backward_pass(dtype):
    class Manual(Task):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()
                optimizer.zero_grad()
            self.model[2].weight.data.mul_(0.5)  # as in weight clipping, unseen by autograd

        def configure_optimizers(self):
            first, second = self.model[:3].parameters(), self.model[3:].parameters()
            return adam_like_sgd(first, 1.0), torch.optim.SGD(second, 1.0)

    task, batches = Manual(mlp()), regression_batches(4)
    task.automatic_optimization = False
    actual, expected = update(task, batches, FP8Precision(compute_dtype=dtype)), update(task, batches)
    assert max(map(error, actual, expected)) < 0.2


def test_a_forward_after_a_manual_step_sees_the_new_weights_under_autocast():
    class Twice(Task):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.losses = [self.loss(batch), copy.deepcopy(self.model)(batch[0]).float()]

    task, batches = Twice(mlp(), lr=0.1), regression_batches(1)
    task.automatic_optimization = False
    trainer(FP8Precision(compute_dtype="bf16")).fit(task, loader(batches))
    assert task.losses[0] == nn.functional.mse_loss(task.losses[1], batches[0][1])


def test_weights_are_cast_once_a_step_and_the_result_is_the_same():
    task, batches, casts = Task(mlp()), regression_batches(8), Counter()
    with observing(lambda quantizer, *_: casts.update([quantizer.role])):
        cached = update(task, batches, FP8Precision(cache_weights=True), accumulate_grad_batches=4)
    assert (casts["weight"], casts["input"]) == (2 * 2, 2 * 8)
    uncached = update(task, batches, FP8Precision(), accumulate_grad_batches=4)
    torch.testing.assert_close(cached, uncached, rtol=0, atol=0)


@pytest.mark.parametrize("weight_dtype", [None, "bf16"])
def test_validation_in_mid_window_sees_the_averaged_weights_and_training_does_not(weight_dtype):
    class Checked(Task):
        def validation_step(self, batch, index):
            assert torch.equal(
                self.loss(batch), copy.deepcopy(self.model)(batch[0]).float().sub(batch[1]).square().mean()
            )
            self.validated = self.loss(batch).item()

    tasks, batches = [Checked(mlp())], regression_batches(8)
    tasks.append(copy.deepcopy(tasks[0]))
    for task, callbacks in zip(tasks, ([EMAWeightAveraging(decay=0.9)], []), strict=True):
        options = {"accumulate_grad_batches": 2, "val_check_interval": 7, "callbacks": callbacks}
        trainer(FP8Precision(weight_dtype=weight_dtype, cache_weights=True, fp8_eval=True), **options).fit(
            task, loader(batches), loader(batches[:1])
        )
    assert tasks[0].losses == tasks[1].losses and tasks[0].validated > tasks[1].validated


@pytest.mark.parametrize("weight_dtype", [None, "bf16"])
def test_stochastic_weight_averaging(weight_dtype):
    task, batches = Task(mlp().bfloat16().float(), torch.optim.SGD, lr=0.3), regression_batches(3)
    actual, expected = (
        update(task, batches, *plugins, max_epochs=4, callbacks=[StochasticWeightAveraging(0.3, 2)])
        for plugins in ([FP8Precision(weight_dtype=weight_dtype)], [])
    )
    assert error(actual, expected) < 0.15


def test_logits_that_leave_the_training_step_unread_are_those_of_that_step():
    class Returning(Task):
        def training_step(self, batch, index):
            self.expected = self.model(batch["input_ids"], batch["attention_mask"]).logits
            self.output = self.model(**batch)
            return self.output.loss

    task = Returning(causal_lm())
    trainer(FP8Precision()).fit(task, loader([padded_batch()]))
    assert torch.equal(task.output.logits, task.expected)


@pytest.mark.parametrize("options", [{}, {"weight_dtype": "bf16"}, {"compute_dtype": "fp16"}])
def test_resuming_is_bit_exact(options, tmp_path):
    task, data = Task(mlp()), loader(regression_batches(3))
    whole, first = copy.deepcopy(task), trainer(FP8Precision(**options))
    trainer(FP8Precision(**options), max_epochs=2).fit(whole, data)
    first.fit(task, data)
    first.save_checkpoint(tmp_path / "first.ckpt")
    resumed = Task(mlp())
    trainer(FP8Precision(**options), max_epochs=2).fit(
        resumed, data, ckpt_path=tmp_path / "first.ckpt", weights_only=True
    )
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


class TestSkipping:
    @pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
    @pytest.mark.parametrize("clip", [None, "norm", "value"])
    @pytest.mark.parametrize("weight_dtype", [None, "bf16"])
    def test_a_non_finite_step_leaves_no_trace_but_its_count(self, kind, clip, weight_dtype):
        class Spoil(Callback):
            def on_after_backward(self, trainer, task):
                if trainer.global_step in (0, 2):
                    task.model[2].weight.grad[3, 3] = torch.inf

        task, batches = Task(mlp(), kind), regression_batches(5)
        options = {"gradient_clip_val": clip and 0.1, "gradient_clip_algorithm": clip}
        plugin = FP8Precision(weight_dtype=weight_dtype)
        actual = update(task, batches, plugin, callbacks=[Spoil()], **options)
        expected = update(
            task, [batches[1], *batches[3:]], FP8Precision(weight_dtype=weight_dtype), **options
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert plugin.skipped_steps == 2

    def test_a_long_run_stops_with_the_first_bad_layer_even_inside_a_fused_block(self):
        task = Task(causal_lm())
        task.model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
        with pytest.raises(FloatingPointError, match=r"output of 'model.model.layers.1.mlp.up_proj'"):
            trainer(FP8Precision(max_skipped_steps=5)).fit(task, loader([padded_batch()] * 20))
        assert not any(module._forward_hooks for module in task.modules())

    def test_a_fault_of_the_backward_pass_is_named_by_its_gradient(self):
        task = Task(mlp())
        task.model[3].register_full_backward_hook(lambda _, grads, __: (grads[0] * torch.nan,))
        with pytest.raises(FloatingPointError, match=r"gradient of 'model.2.bias'"):
            trainer(FP8Precision(max_skipped_steps=5)).fit(task, loader(regression_batches(20)))

    def test_a_step_without_a_loss_is_no_skip(self):
        class Idle(Task):
            def training_step(self, batch, index):
                return None

        task, plugin = Idle(mlp()), FP8Precision()
        trainer(plugin, gradient_clip_val=1.0).fit(task, loader(regression_batches(2)))
        assert plugin.skipped_steps == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_plugin_can_be_copied_as_when_ranks_are_spawned(duplicate):
    task, data, plugin = Task(mlp()), loader(regression_batches(2)), FP8Precision()
    trainer(plugin).fit(task, data)
    task.trainer = None
    task, plugin = duplicate((task, plugin))
    run = trainer(plugin)
    run.fit(task, data)
    assert isinstance(run.optimizers[0], FP8AdamW) and len(task.losses) == 4


def test_lightnings_own_fsdp_leads_to_ours():
    with pytest.raises(TypeError, match="strategy='fp8_fsdp'"):
        FSDPStrategy().precision_plugin = FP8Precision()
    assert Trainer(plugins=[FP8Precision()], strategy="fp8_fsdp", logger=False).strategy
