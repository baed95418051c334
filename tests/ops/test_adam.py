"""The Adam kernel against its definition: on the GPU, or else compiled for sm_90 and interpreted."""

import re

import pytest
import torch

from fp8lightning import FP8Adam, FP8AdamW
from fp8lightning.ops import dispatch
from fp8lightning.ops.adam_update import assert_same_update
from tests import kernel_harness
from tests.kernel_harness import kernel_device, machine_code, simulated_gpu
from tests.optim.helpers import assert_same_bits, parameter, snapshot, take_steps

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("shape", "dtype", "grad_dtype", "kind", "options", "size"),
    [
        ((35, 128), BF16, BF16, FP8AdamW, {}, 1.0),
        ((17, 256), BF16, FP32, FP8AdamW, {"eps": 0.0}, 1e-30),
        ((17, 256), BF16, FP32, FP8AdamW, {"betas": (0.0, 0.9999)}, 1e30),
        ((29, 16, 3, 3), FP16, FP32, FP8Adam, {"weight_decay": 0.1, "maximize": True}, 1.0),
        ((23, 201), FP32, FP16, FP8AdamW, {"amsgrad": True}, 1.0),
        ((1100,), FP16, FP16, FP8AdamW, {"amsgrad": True, "lr": 1e-7}, 1.0),
        ((), FP32, FP32, FP8Adam, {}, 1e-9),
        *[((32, 128), BF16, FP32, FP8AdamW, {"eps": 1e-30}, 10.0**power) for power in range(-25, 30, 10)],
    ],
)
def test_kernel_matches_definition(shape, dtype, grad_dtype, kind, options, size):
    weight = (torch.randn(shape) * 10 ** (-6 * torch.rand(shape))).to(dtype).requires_grad_()
    definition = kind([weight], **{"lr": 0.01} | options)
    decades = 14 * torch.rand(shape[:1] + (1,) * (len(shape) - 1))
    sizes = size * 10 ** (-decades * torch.rand(shape)) * (torch.rand(shape) < 0.9)
    for step in range(3):
        grad = (sizes * torch.randn(shape)).to(grad_dtype)
        if shape:
            grad[1] = 0
            grad[2] = torch.nan if step == 1 else grad[2]
            grad.view(-1)[-1] *= torch.inf if step == 1 else 1
        with kernel_device(checks=step == 0) as device:
            kernel = kind([twin := weight.detach().to(device, copy=True).requires_grad_()])
            kernel.load_state_dict(definition.state_dict())
            kernel.gradients, version = {twin: grad.to(device)}, twin._version
            kernel.step()
        definition.gradients = {weight: grad}
        definition.step()
        assert twin._version > version
        actual = {key: value.detach().cpu() for key, value in {"weight": twin, **kernel.state[twin]}.items()}
        expected = {"weight": weight.detach(), **definition.state[weight]}
        assert_same_update(actual, expected, definition.param_groups[0]["lr"])


def test_a_skipped_step_writes_nothing():
    with kernel_device() as device:
        weight = parameter(35, 128, dtype=BF16).detach().to(device).requires_grad_()
        optimizer = FP8AdamW([weight])
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        before = snapshot(optimizer)
        optimizer.found_inf = torch.ones((), device=device)
        weight.grad.fill_(torch.inf)
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_one_binary_serves_every_step_rate_and_size_and_is_the_one_checked():
    optimizer = FP8AdamW([parameter(32, 128, dtype=BF16), parameter(1, 4096, dtype=BF16)])
    with simulated_gpu() as launched:
        for step, lr in enumerate([1e-3, 1.0, 0, torch.tensor(0.5)]):
            optimizer.param_groups[0].update(lr=lr, weight_decay=step)
            optimizer.grad_scale = torch.tensor(2.0) if step % 2 else None
            take_steps(optimizer, [step])
    assert len(launched) > 8 and len({kernel.hash for kernel in launched}) == 1


@pytest.mark.parametrize("output", ["weight", "low_bits", "momentum", "rms", "scales", "peak_rms"])
def test_a_wrong_output_stops_the_run_before_the_weight_is_touched(monkeypatch, output):
    def miscompiled(kernel, grid, args):
        right(kernel, grid, args)
        named = dict(zip([name.removesuffix("_at") for name in kernel.arg_names], args, strict=True))
        named[output][::4].zero_()

    right = kernel_harness._interpret
    monkeypatch.setattr(kernel_harness, "_interpret", miscompiled)
    optimizer = FP8AdamW([weight := parameter(32, 128, dtype=BF16)], amsgrad=True)
    before = weight.detach().clone()
    with simulated_gpu(compile=False), pytest.raises(dispatch.KernelMismatchError):
        take_steps(optimizer, [0])
    assert torch.equal(weight, before)


@pytest.mark.parametrize("width", [2048, 576])
@pytest.mark.parametrize("grad_dtype", [BF16, FP32])
def test_the_machine_code_can_keep_up_with_memory(width, grad_dtype):
    """An H100 issues about 125 instructions in the time that it takes to move one entry's bytes."""
    optimizer = FP8AdamW([weight := parameter(16, width, dtype=BF16)])
    optimizer.gradients = {weight: torch.zeros(weight.shape, dtype=grad_dtype)}
    with simulated_gpu(interpret=False) as launched:
        optimizer.step()
    instructions, registers, stack = machine_code(launched[-1])
    print(f" {len(instructions) / 8:.0f} instructions an entry, {registers} registers")
    assert len(instructions) / 8 < 115 and registers <= 72 and stack == 0
    assert not [name for name in instructions if re.match(r"(LDG|STG).*\.[US](8|16)", name)]


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    weight = torch.randn(512, 512, device="cuda", dtype=BF16, requires_grad=True)
    optimizer = FP8AdamW([weight])
    weight.grad = torch.randn_like(weight)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[weight]["step"] == 2


@pytest.mark.gpu
def test_more_entries_than_int32_counts():
    weight = torch.zeros(2**17 + 8, 2**14, device="cuda", dtype=BF16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    FP8AdamW([weight], lr=0.5).step()
    assert weight.min() == weight.max() == -0.5
