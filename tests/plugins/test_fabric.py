import copy
from unittest import mock

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from fp8lightning import FP8AdamW, FP8FabricPrecision, FP8Precision
from fp8lightning.layers.linear import FP8Linear
from tests.models import Task, loader, mlp, regression_batches, trainer


def set_up(model, kind=torch.optim.AdamW, **options):
    fabric = Fabric(accelerator="cpu", devices=1, plugins=[FP8FabricPrecision(**options)])
    return fabric, *fabric.setup(model, kind(model.parameters(), lr=1e-2))


def train(fabric, model, optimizer, batches):
    for x, y in batches:
        fabric.backward(torch.nn.functional.mse_loss(model(x).float(), y))
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


@pytest.mark.parametrize(
    "options", [{}, {"backend": "torchao"}, {"compute_dtype": "fp16"}, {"weight_dtype": "bf16"}]
)
def test_fabric_trains_to_the_trainers_bits_and_skips_the_same_step(options):
    task, batches = Task(mlp()), regression_batches(5)
    batches[2][0][0, 0] = torch.nan
    fabric, *parts = set_up(copy.deepcopy(task.model), **options)
    trainer(FP8Precision(**options)).fit(task, loader(batches))
    torch.testing.assert_close(train(fabric, *parts, batches), list(task.parameters()), rtol=0, atol=0)
    assert fabric.strategy.precision.skipped_steps == 1 and isinstance(parts[1].optimizer, FP8AdamW)


def test_clipping_sees_unscaled_gradients():
    ((x, y),), plain = regression_batches(1), mlp()
    fabric, model, optimizer = set_up(copy.deepcopy(plain), compute_dtype="fp16")
    fabric.backward((model(x) - y).square().mean())
    (plain(x) - y).square().mean().backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    assert fabric.clip_gradients(model, optimizer, max_norm=1.0).item() == pytest.approx(
        expected.item(), rel=0.1
    )


@pytest.mark.parametrize(
    ("kind", "weight_dtype"), [(torch.optim.AdamW, None), (FP8AdamW, "bf16"), (torch.optim.AdamW, "bf16")]
)
def test_resuming_is_bit_exact_or_refused(kind, weight_dtype, tmp_path):
    batches, path = regression_batches(4), tmp_path / "state.ckpt"
    first, second = (set_up(mlp(), kind, weight_dtype=weight_dtype) for _ in range(2))
    train(*first, batches[:2])
    first[0].save(path, {"model": first[1], "optimizer": first[2]})
    second[0].load(path, {"model": second[1], "optimizer": second[2]})
    if kind is torch.optim.AdamW and weight_dtype:
        with pytest.raises(ValueError, match="Build fp8lightning's FP8AdamW"):
            train(*second, batches[2:])
    else:
        torch.testing.assert_close(train(*second, batches[2:]), train(*first, batches[2:]), rtol=0, atol=0)


def test_beside_a_gpu_conversion_waits_until_the_models_device_is_known():
    plain, plugin = mlp(), FP8FabricPrecision()
    with mock.patch("torch.cuda.is_available", return_value=True):
        plugin.convert_module(plain)
    assert plugin.report is None
    with plugin.forward_context():
        assert isinstance(plain[2], FP8Linear)


@pytest.mark.parametrize("make", [mlp, lambda: Task(mlp())])
def test_the_trainers_plugin_leads_to_fabrics(make):
    with pytest.raises(TypeError, match=r"use `Fabric\(plugins=\[FP8FabricPrecision\(\)\]\)`"):
        Fabric(accelerator="cpu", plugins=[FP8Precision()]).setup(make())


def test_fabrics_plugin_leads_to_the_trainers():
    with pytest.raises(MisconfigurationException, match="a Trainer takes FP8Precision"):
        trainer(FP8FabricPrecision())


@pytest.mark.parametrize("kind", [FP8Precision, FP8FabricPrecision])
def test_fabrics_fsdp_leads_to_what_shards_in_fabric(kind):
    with pytest.raises(
        TypeError, match="Fabric takes FP8FabricPrecision, and shards with ModelParallelStrategy"
    ):
        FSDPStrategy().precision = kind()  # as Fabric does on a GPU; it refuses a CPU before that
