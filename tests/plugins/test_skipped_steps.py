"""A skipped step is announced, leaves no trace, and stops a run that loses most of its steps."""

import contextlib
import copy
import io
import re
import sys

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch import Callback
from torch import nn
from torch.overrides import TorchFunctionMode

from fp8lightning import FP8FabricPrecision, FP8Precision
from fp8lightning.plugins import finite_probes
from tests.distributed.ranks import on_ranks
from tests.models import Task, causal_lm, loader, mlp, padded_batch, regression_batches, trainer

INPUT, LABEL = 0, 1


def spoilt(count, bad, part=INPUT):
    batches = [[x.clone(), y] for x, y in regression_batches(count)]
    for index in bad:
        batches[index][part][3, 3] = torch.nan
    return batches


def fit(task, batches, plugin=None, **options):
    task = copy.deepcopy(task)
    trainer(plugin or FP8Precision(), **options).fit(task, loader(batches))
    return task


def announcement(capsys):
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "skipped step" in line]
    return line


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class Root(nn.Module):
    """NaN in its third call only."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return (x.abs() + 1 if self.calls != 3 else x - 9).sqrt()


class TestAnnouncing:
    @pytest.mark.parametrize("steps", [4, 20])
    @pytest.mark.parametrize(
        ("part", "place"),
        [(INPUT, "in the input of 'model.0'"), (LABEL, "in the loss, after a finite output of 'model.6'")],
    )
    def test_a_bad_batch_once(self, part, place, steps, capsys):
        task = fit(Task(mlp()), spoilt(steps, [2, 3], part))
        assert re.search(f"skipped step 3 .* begin {place}", announcement(capsys))
        assert not any(module._forward_hooks for module in task.modules())

    def test_a_layer_that_fails_in_one_micro_batch(self, capsys):
        task = Task(mlp())
        task.model[3] = Root()
        fit(task, regression_batches(6), accumulate_grad_batches=2)
        assert re.search("step 2 .* in the output of 'model.3'", announcement(capsys))

    def test_layers_beyond_the_budget_are_given_as_a_range(self, capsys, monkeypatch):
        monkeypatch.setattr(finite_probes, "_BYTES_PER_PASS", 32 * 64 * 4)
        task = Task(mlp())
        task.model[3] = Root()
        fit(task, regression_batches(3))
        assert "between the output of 'model.0' and the output of 'model.6'" in announcement(capsys)

    @pytest.mark.parametrize("clip", [None, "norm", "value"])
    def test_a_gradient(self, clip, capsys):
        class Spoil(Callback):
            def on_after_backward(self, trainer, task):
                task.model[2].weight.grad[3, 3] = torch.inf

        options = {"gradient_clip_val": clip and 0.1, "gradient_clip_algorithm": clip}
        fit(Task(mlp()), regression_batches(1), callbacks=[Spoil()], **options)
        assert "at the gradient of 'model.2.weight'" in announcement(capsys)

    @pytest.mark.parametrize("in_place", [False, True])
    def test_a_compiled_model_is_not_compiled_again_nor_is_its_loss_blamed(self, in_place, capsys):
        class Net(nn.Sequential):
            def forward(self, x):  # torch.compile may pass over a forward of torch's own
                return self[2](self[0](x))

        task, graphs = Task(Net(*mlp(24, 64, 8))), []
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        torch.compiler.reset()
        if in_place:
            task.model.compile(**options)
        else:
            task.model = torch.compile(task.model, **options)
        trainer(FP8Precision(exclude="*")).fit(task, loader(spoilt(12, [2])))
        place = "between the batch and the loss" if in_place else "in the input of 'model'"
        assert place in announcement(capsys) and len(graphs) == 1

    def test_a_fused_block(self, capsys):
        task = Task(causal_lm())
        task.model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
        fit(task, [padded_batch()])
        assert "in the output of 'model.model.layers.1'." in announcement(capsys)


class TestStopping:
    @pytest.mark.parametrize("dtype", [None, "fp16"])
    def test_a_run_that_loses_most_steps_but_few_in_a_row(self, dtype):
        plugin = FP8Precision(compute_dtype=dtype)
        with pytest.raises(FloatingPointError, match=r"5\d of the last 6\d steps .* in the loss"):
            fit(Task(mlp()), spoilt(300, [i for i in range(300) if i % 8], LABEL), plugin)
        assert plugin.state_dict()["loss_scale"] == 2**16

    def test_a_run_that_loses_a_third_goes_on(self):
        plugin = FP8Precision(max_skipped_steps=5)
        fit(Task(mlp()), spoilt(45, range(0, 45, 3)), plugin)
        assert plugin.skipped_steps == 15

    @pytest.mark.parametrize("factor", [1e7, torch.inf])
    def test_the_search_for_a_loss_scale_is_silent_but_not_endless(self, factor, capsys):
        task, plugin = Task(mlp()), FP8Precision(compute_dtype="fp16", max_skipped_steps=2)
        task.model.register_full_backward_pre_hook(lambda _, grads: ((grads[0].float() * factor).half(),))
        if factor == torch.inf:
            with pytest.raises(FloatingPointError, match="in the backward pass"):
                fit(task, regression_batches(50), plugin)
        else:
            fit(task, regression_batches(35), plugin)
            assert 10 < plugin.skipped_steps < 30 and "skipped step" not in capsys.readouterr().out


class Remembering(nn.Module):
    """Writes to its buffers in each way that models do."""

    def __init__(self):
        super().__init__()
        for name in ("assigned", "through_data"):
            self.register_buffer(name, torch.zeros(64))
        for name in ("queue", "large_assigned", "constant"):
            self.register_buffer(name, torch.zeros(2048, 64))

    def forward(self, x):
        mean = x.detach().mean(0)
        self.assigned = 0.9 * self.assigned + mean
        self.large_assigned = self.large_assigned + mean
        self.through_data.data.add_(mean)
        self.queue.data[:32] += x.detach()
        return x


def stateful():
    model = mlp()
    model[1], model[3] = nn.BatchNorm1d(64), Remembering()
    return model


class TwoOptimizers(Task):
    """As a GAN: each optimizer has a forward pass of its own."""

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model[:3].parameters()), torch.optim.SGD(self.model[3:].parameters())


class TestBuffers:
    @pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_a_skipped_step_leaves_none_changed(self, kind, accumulate):
        task, batches = Task(stateful(), kind), spoilt(8, [0, 5])
        kept = [b for i, b in enumerate(batches) if i // accumulate not in (0, 5 // accumulate)]
        actual = fit(task, batches, accumulate_grad_batches=accumulate)
        assert_same_state(actual, fit(task, kept, accumulate_grad_batches=accumulate))
        assert actual.model[1].num_batches_tracked == len(kept)
        assert actual.eval().loss(batches[1]).isfinite()

    def test_under_manual_optimization(self):
        task, batches = TwoOptimizers(stateful()), spoilt(4, [0, 2])
        task.automatic_optimization = False
        assert_same_state(fit(task, batches), fit(task, batches[1::2]))

    def test_in_fabric_with_two_models_that_step_in_turn(self, capsys):
        def train(models, batches):
            plugin = FP8FabricPrecision()
            fabric = Fabric(accelerator="cpu", devices=1, plugins=[plugin])
            pairs = [fabric.setup(model, torch.optim.AdamW(model.parameters())) for model in models]
            (first, first_optimizer), (second, second_optimizer) = pairs
            for x, y in batches:
                early = first(x)  # its graph holds BatchNorm's buffers while the other optimizer steps
                fabric.backward((second(x.nan_to_num()) - y).square().mean() * x.mean())
                second_optimizer.step()
                fabric.backward((early - y).square().mean() + second(x).mean() * 0)
                first_optimizer.step()
                models.zero_grad()
            assert plugin.skipped_steps == 2 * (len(batches) - 2)
            return models

        models, batches = nn.ModuleList([stateful(), stateful()]), spoilt(4, [0, 2])
        assert_same_state(train(copy.deepcopy(models), batches), train(models, batches[1::2]))
        assert "in the input of '0.0'" in announcement(capsys)

    def test_later_steps_neither_read_from_the_device_nor_copy_a_large_constant(self):
        faults = []

        class Watch(TorchFunctionMode, Callback):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                caller = sys._getframe(1).f_globals["__name__"]
                if (
                    function.__name__ in ("item", "__bool__", "__int__", "__float__")
                    and ".plugins." in caller
                ):
                    faults.append(caller)
                if function is torch.cat and any(t.data_ptr() == self.constant for t in args[0]):
                    faults.append("copied")
                return function(*args, **kwargs or {})

            def on_train_batch_start(self, trainer, task, batch, index):
                self.constant = task.model[3].constant.data_ptr()
                if index == 1:
                    stack.enter_context(self)

            def on_train_epoch_end(self, *_):
                stack.close()

        with contextlib.ExitStack() as stack:
            fit(Task(stateful()), spoilt(12, [2]), callbacks=[Watch()])
        assert not faults


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_a_veto_skips_and_counts_a_step_but_is_no_alarm(kind, dtype, capsys):
    task, batches = Task(stateful(), kind), regression_batches(14)
    plugin, answers = FP8Precision(compute_dtype=dtype, max_skipped_steps=1), [None, torch.tensor(False)]
    plugin.guard.veto = iter(answers + [torch.tensor(True)] * 12).__next__
    assert_same_state(fit(task, batches, plugin), fit(task, batches[:2], FP8Precision(compute_dtype=dtype)))
    assert plugin.skipped_steps == 12 and plugin.state_dict()["loss_scale"] == 2**16
    assert "skipped step" not in capsys.readouterr().out


def lose_steps_on_rank_1():
    results = []
    for strategy, dtype in (("ddp", None), ("fp8_fsdp", "fp16")):
        task, plugin = Task(stateful()), FP8Precision(compute_dtype=dtype, max_skipped_steps=3)
        batches = spoilt(30, range(1, 30) if dist.get_rank() else [])
        run = trainer(plugin, strategy=strategy, devices=2, use_distributed_sampler=False)
        with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(FloatingPointError):
            run.fit(task, loader(batches))
        assert task.model[1].num_batches_tracked == 1 and all(b.isfinite().all() for b in task.buffers())
        said = "On rank 1, non-finite values begin in the input of 'model.0'" in printed.getvalue()
        assert said == bool(dist.get_rank())
        results.append((run.global_step, plugin.state_dict()["loss_scale"]))
    return results


def test_all_ranks_decide_alike_and_the_one_with_the_bad_batch_says_so():
    first, second = on_ranks(2, lose_steps_on_rank_1)
    assert first == second == [(10, 2**16)] * 2
