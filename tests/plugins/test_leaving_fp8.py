"""A run leaves FP8 at any checkpoint, and keeps its Adam moments and its weights' low bits."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback

from fp8lightning import FP8AdamW, FP8FabricPrecision, FP8Precision, leave_fp8
from fp8lightning.distributed import consolidate
from fp8lightning.distributed.checkpoint import load_whole
from fp8lightning.ops.adam import read_moments
from fp8lightning.ops.adam_format import join_weight
from fp8lightning.optim.master import keep_fp32_copies
from tests.distributed.ranks import on_ranks
from tests.models import Task, error, loader, mlp, regression_batches, trainer

RELEASED = Path(__file__).parents[1] / "released/v1"
DATA = loader(regression_batches(3))


def reversed_adamw(params, lr):
    """Its order is not the model's, in which two weights have one shape."""
    return torch.optim.AdamW(params[::-1], lr=lr, amsgrad=True)


class AnyPrecision(Task):
    def loss(self, batch):
        return super().loss((batch[0], batch[1].float()))


def task():
    return AnyPrecision(mlp(), reversed_adamw)


def saved_run(path, weight_dtype=None, **options):
    run = trainer(FP8Precision(weight_dtype=weight_dtype), **options)
    run.fit(task(), DATA)
    run.save_checkpoint(path)
    return path


class Start(Callback):
    """What a resumed run starts from: each parameter's state, with the most exact weight there is."""

    def on_train_start(self, trainer, _):
        (optimizer,) = trainer.optimizers
        assert type(optimizer) is torch.optim.AdamW
        self.states = []
        for param in optimizer.param_groups[0]["params"]:
            state = dict(optimizer.state[param])
            state["weight"] = state.pop("fp32_copy", param.detach())
            self.states.append({k: getattr(v, "full_tensor", v.clone)() for k, v in state.items()})


def check_resuming(path, source, *plugins, **options):
    start, resumed = Start(), task()
    run = trainer(*plugins, max_epochs=2, callbacks=[start], **options)
    run.fit(resumed, DATA, ckpt_path=path, weights_only=True)
    assert run.global_step == 6 and all(loss < 0.4 for loss in resumed.losses)

    saved = load_whole(source)
    for index, weight in enumerate(reversed(saved["state_dict"].values())):
        state = saved["optimizer_states"][0]["state"][index]
        momentum, rms = read_moments(state)
        expected = {
            "step": torch.tensor(3.0),
            "exp_avg": momentum * rms,
            "exp_avg_sq": rms**2,
            "max_exp_avg_sq": state["peak_rms"].float() ** 2,
            "weight": join_weight(weight, state["low_bits"]) if "low_bits" in state else weight,
        }
        torch.testing.assert_close(start.states[index], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after"), [(None, None), ("bf16", "bf16"), ("bf16", None), ("fp16", None)]
)
def test_with_fp8_optimizer_off(before, after, tmp_path):
    path = saved_run(tmp_path / "fp8.ckpt", before)
    check_resuming(path, path, FP8Precision(fp8_optimizer=False, weight_dtype=after))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_under_our_strategies_with_lightnings_precisions(precision, tmp_path):
    path = saved_run(tmp_path / "fp8.ckpt", "bf16")
    check_resuming(path, path, strategy="fp8_ddp", precision=precision)


def leave_on_two_ranks(path):
    options = {"strategy": "fp8_fsdp", "devices": 2, "use_distributed_sampler": False}
    saved_run(path, "bf16", **options)
    check_resuming(path, path, FP8Precision(fp8_optimizer=False, weight_dtype="bf16"), **options)
    check_resuming(path, path, **options)


def test_from_a_folder_on_its_ranks_and_by_the_command_with_no_plugin(tmp_path):
    folder, plain = tmp_path / "fp8.ckpt", tmp_path / "plain.ckpt"
    on_ranks(2, leave_on_two_ranks, folder)
    consolidate.main([str(folder), str(plain), "--leave-fp8"])
    check_resuming(plain, folder)
    with pytest.raises(FileExistsError, match="Choose another name"):
        leave_fp8(folder, plain)


@pytest.mark.parametrize("name", ["whole.ckpt", "sharded.ckpt"])
def test_released_checkpoints_convert(name, tmp_path):
    leave_fp8(RELEASED / name, tmp_path / "plain.ckpt")
    (saved,) = torch.load(tmp_path / "plain.ckpt", weights_only=True)["optimizer_states"]
    assert {key for state in saved["state"].values() for key in state} == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("shape", [(), (0, 4), (7,), (64, 200), (32, 16, 3, 3)])
def test_a_bare_optimizer_goes_on_as_if_it_had_always_been_torchs(shape, tmp_path):
    def step(optimizer, gradients):
        (param,) = optimizer.param_groups[0]["params"]
        before = param.detach().clone()
        for param.grad in gradients:
            optimizer.step()
        return param.detach() - before

    make = partial(torch.zeros, shape, requires_grad=True)
    gradients = torch.randn(21, *shape) + 1
    ours, theirs, converted, direct = FP8AdamW([make()]), *(torch.optim.AdamW([make()]) for _ in range(3))
    for optimizer in (ours, theirs):
        step(optimizer, gradients[:20])
    torch.save(ours.state_dict(), tmp_path / "fp8.pt")
    leave_fp8(tmp_path / "fp8.pt", tmp_path / "plain.pt")
    converted.load_state_dict(torch.load(tmp_path / "plain.pt", weights_only=True))
    keep_fp32_copies(direct)
    direct.load_state_dict(ours.state_dict())
    expected, actual = step(theirs, gradients[20:]), step(converted, gradients[20:])
    assert torch.equal(step(direct, gradients[20:]), actual)
    assert not actual.numel() or error(actual, expected) < 0.05


def test_in_fabric(tmp_path):
    def run(model, path=None, **options):
        fabric = Fabric(accelerator="cpu", devices=1, plugins=[FP8FabricPrecision(**options)])
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        if path:
            fabric.load(path, state)
        for x, y in DATA:
            fabric.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(path or tmp_path / "fp8.ckpt", state)
        return copy.deepcopy(optimizer.state_dict())

    run(mlp())
    leave_fp8(tmp_path / "fp8.ckpt", tmp_path / "plain.ckpt")
    direct, converted = (run(mlp(), tmp_path / f"{n}.ckpt", fp8_optimizer=False) for n in ("fp8", "plain"))
    torch.testing.assert_close(direct["state"], converted["state"], rtol=0, atol=0)
    assert direct["state"][2]["step"] == 6 and "exp_avg" in direct["state"][2]
