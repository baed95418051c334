import copy
import dataclasses
import pickle
import subprocess
import sys

import pytest
import torch

from fp8lightning import FP8Precision, convert
from tests.models import Task, casts_seen, error, loader, mlp, regression_batches, trainer


def own_config():
    from torchao.float8 import Float8GemmConfig, Float8LinearConfig

    return Float8LinearConfig(round_scales_to_power_of_2=True, gemm_config_output=Float8GemmConfig(False))


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "rowwise_with_gw_hp", own_config])
def test_losses_equal_those_of_a_hand_written_loop(scaling):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    scaling = scaling() if callable(scaling) else scaling
    config = Float8LinearConfig.from_recipe_name(scaling) if isinstance(scaling, str) else scaling
    task, batches = Task(mlp()), regression_batches(6, rows=21)
    by_hand, expected = copy.deepcopy(task), []
    convert_to_float8_training(
        by_hand.model,
        config=dataclasses.replace(config, emulate=True),
        module_filter_fn=lambda _, name: name in ("2", "4"),
    )
    optimizer = by_hand.configure_optimizers()
    for batch in batches:
        loss = by_hand.loss(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    trainer(FP8Precision("torchao", scaling=scaling, fp8_optimizer=False)).fit(task, loader(batches))
    assert task.losses == expected


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "rowwise_with_gw_hp", own_config])
def test_observers_see_the_very_operands_that_torchao_multiplies(scaling):
    layer = torch.nn.Linear(32, 48, bias=False)
    convert(layer, backend="torchao", keep_ends=False, scaling=scaling() if callable(scaling) else scaling)
    layer = pickle.loads(pickle.dumps(layer))
    x, grad = (torch.randn(20, 32) * torch.randn(20, 1).mul(4).exp()).requires_grad_(), torch.randn(20, 48)
    outputs = [layer(x)]
    seen = casts_seen(lambda: (outputs.append(layer(x)), outputs[1].backward(grad)))
    assert torch.equal(*outputs) and torch.equal(x.grad, torch.autograd.grad(outputs[0], x, grad)[0])
    assert torch.equal(seen["", "input"][0], x) and torch.equal(seen["", "gradient"][0], grad)
    assert error(seen["", "input"][1] @ seen["", "weight"][1].t(), outputs[0]) < 1e-6
    if "rowwise" not in str(scaling):  # which casts the weight anew for the backward pass
        assert error(seen["", "gradient"][1] @ seen["", "weight"][1], x.grad) < 1e-6


def test_a_users_config_keeps_its_own_accumulation_unless_told_otherwise():
    def is_fast(**options):
        backend = convert(mlp(), backend="torchao", scaling=own_config(), **options).backend
        return backend.config.gemm_config_output.use_fast_accum

    assert not is_fast() and is_fast(fast_accum="forward")


def test_grad_format_does_not_leak_into_torchaos_shared_defaults():
    def grad_dtype(**options):
        return convert(
            mlp(), backend="torchao", **options
        ).backend.config.cast_config_grad_output.target_dtype

    assert (grad_dtype(grad_format="e4m3"), grad_dtype()) == (torch.float8_e4m3fn, torch.float8_e5m2)


def test_it_is_quiet_on_import_and_no_other_path_imports_it():
    code = (
        "import sys, torch, fp8lightning\n"
        "fp8lightning.convert(torch.nn.Linear(2, 2)); fp8lightning.FP8AdamW\n"
        "assert not {'torchao', 'transformers', 'lightning', 'wandb', 'hydra'} & set(sys.modules)\n"
        "fp8lightning.convert(torch.nn.Linear(2, 2), backend='torchao')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
