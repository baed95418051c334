import copy
import io
import math
import subprocess
import sys

import pytest
import torch

from fp8lightning import FP8Adam, FP8AdamW
from fp8lightning.optim import offload
from tests.optim.helpers import (
    assert_same_bits,
    copy_of,
    parameter,
    precise,
    relative_error,
    snapshot,
    take_steps,
)

PAIRS = [(FP8Adam, torch.optim.Adam), (FP8AdamW, torch.optim.AdamW)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def mixed_parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [parameter(*shape, dtype=dtype) for shape in [(33, 201), (16, 32, 3, 3), (70,), (), (0, 5)]]


def saved_and_loaded(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.5},
        {"amsgrad": True, "betas": (0.8, 0.9)},
        {"maximize": True, "weight_decay": 0.5},
        {"eps": 0.3, "betas": (0.0, 0.5)},
        {"lr": torch.tensor(0.02), "betas": (torch.tensor(0.9), torch.tensor(0.99))},
    ],
)
def test_matches_torch(ours, theirs, options):
    start, a, b = mixed_parameters(), mixed_parameters(), mixed_parameters()
    take_steps(ours(a, **{"lr": 0.02} | options), range(20))
    take_steps(theirs(b, **{"lr": 0.02} | options), range(20))
    for before, actual, expected in zip(start[:2], a, b, strict=False):
        assert relative_error(actual - before, expected - before) < 0.05
    torch.testing.assert_close(a[2:], b[2:])  # fp32 state


def test_groups_schedulers_and_closures():
    def train(kind):
        torch.manual_seed(0)
        a, b, late, unused = (parameter(8, 8) for _ in range(4))
        optimizer = kind([{"params": [a, unused]}, {"params": [b], "lr": 0.3, "weight_decay": 0}], 0.1)
        optimizer.add_param_group({"params": [late], "amsgrad": True})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3, 0.2], total_steps=10)

        def closure():
            optimizer.zero_grad()
            loss = (a @ b + late).square().mean()
            loss.backward()
            return loss

        losses = []
        for _ in range(9):
            losses.append(optimizer.step(closure))
            schedule.step()
        assert unused not in optimizer.state
        return losses, a, b, late

    torch.testing.assert_close(train(FP8AdamW), train(torch.optim.AdamW), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("width", [64, 65, 127, 128, 129, 257, 576, 4096])
def test_bytes_a_parameter(width):
    weight = parameter(math.ceil(4096 / width), width)
    optimizer = FP8AdamW([weight])
    optimizer.init_state()
    state = optimizer.state[weight]
    assert state["momentum"].dtype == state["rms"].dtype == torch.float8_e4m3fn
    assert sum(value.untyped_storage().nbytes() for value in state.values()) <= 2.3 * weight.numel()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_resuming_is_bit_exact(dtype, amsgrad):
    unbroken = FP8AdamW(params := mixed_parameters(dtype), lr=0.01, amsgrad=amsgrad)
    take_steps(unbroken, range(4))
    resumed = FP8AdamW([copy_of(param) for param in params])
    resumed.load_state_dict(saved_and_loaded(unbroken.state_dict()))
    copies = [resumed, copy.deepcopy(unbroken), saved_and_loaded(unbroken, weights_only=False)]
    for optimizer in (unbroken, *copies):
        take_steps(optimizer, range(4, 8))
    for optimizer in copies:
        assert_same_bits(snapshot(optimizer), snapshot(unbroken))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_continues_a_torch_checkpoint(dtype, amsgrad):
    theirs = torch.optim.AdamW(params := mixed_parameters(dtype)[:4], lr=0.01, amsgrad=amsgrad)
    take_steps(theirs, range(20))
    ours = FP8AdamW(a := [copy_of(param) for param in params])
    wide = torch.optim.AdamW(b := [copy_of(param, torch.float32) for param in params])
    for optimizer in (ours, wide):
        optimizer.load_state_dict(saved_and_loaded(theirs.state_dict()))
        take_steps(optimizer, range(20, 30))
    assert ours.state[a[0]]["rms"].dtype == torch.float8_e4m3fn and ours.state[a[0]]["step"] == 30
    assert ours.state_dict()["param_groups"][0]["fp8_state_version"] == 1
    for before, actual, expected in zip(params, a, b, strict=True):
        assert relative_error(precise(ours, actual) - before, expected - before) < 0.05


def test_state_that_does_not_fit_is_refused_and_changes_nothing():
    optimizer = FP8AdamW([parameter(64, 128)])
    take_steps(optimizer, range(2))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    newer, cast, other = (copy.deepcopy(saved) for _ in range(3))
    newer["param_groups"][0]["fp8_state_version"] = 2
    cast["state"][0]["rms"] = cast["state"][0]["rms"].float()
    other["state"][0] = {"momentum_buffer": torch.zeros(64, 128)}
    for bad, message in [(newer, "version 2"), (cast, "do not cast"), (other, "momentum_buffer")]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(bad)
    assert_same_bits(snapshot(optimizer), before)
    with pytest.raises(ValueError, match="same parameters"):
        FP8AdamW([parameter(128, 64)]).load_state_dict(saved)


def test_load_hooks_see_the_state():
    optimizer = FP8AdamW([weight := parameter(64, 128)])
    take_steps(optimizer, range(1))
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(set(saved["state"][0])))
    optimizer.register_load_state_dict_post_hook(lambda self: seen.append(set(self.state[weight])))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [{"step", "momentum", "rms", "scales"}] * 2


def test_init_state_takes_no_step():
    early, lazy = (FP8AdamW(mixed_parameters(torch.bfloat16)) for _ in range(2))
    early.init_state()
    assert len(early.state) == 5
    for optimizer in (early, lazy):
        take_steps(optimizer, range(2))
    assert_same_bits(snapshot(early), snapshot(lazy))


def test_found_inf_and_grad_scale_are_read_after_the_closure():
    scaled, plain = (FP8AdamW(mixed_parameters(torch.bfloat16), eps=0.1) for _ in range(2))
    take_steps(plain, range(2))
    take_steps(scaled, range(2))

    def closure(factor, found_inf):
        for ours, theirs in zip(*(o.param_groups[0]["params"] for o in (scaled, plain)), strict=True):
            ours.grad = theirs.grad * factor
        scaled.grad_scale, scaled.found_inf = torch.tensor([1024.0]), torch.tensor(found_inf)

    scaled.step(lambda: closure(torch.nan, 2.0))
    assert_same_bits(snapshot(scaled), snapshot(plain))
    scaled.step(lambda: closure(1024, False))
    plain.step()
    assert_same_bits(snapshot(scaled), snapshot(plain))


def test_under_a_grad_scaler():
    scaled, plain = FP8AdamW([a := parameter(64, 64)], eps=0.1), FP8AdamW([b := copy_of(a)], eps=0.1)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        scaled.zero_grad()
        scaler.scale(a.square().sum() * factor).backward()
        scaler.step(scaled)
        scaler.update()
    for _ in range(2):
        b.grad = 2 * b.detach()
        plain.step()
    assert_same_bits(snapshot(scaled), snapshot(plain))


def test_lightnings_mixed_precision_clips_for_it():
    from lightning.pytorch.plugins import MixedPrecision

    optimizer = FP8AdamW([weight := parameter(4)])
    weight.grad = torch.ones(4)
    MixedPrecision("bf16-mixed", "cpu").clip_gradients(optimizer, 1.0)
    torch.testing.assert_close(weight.grad, torch.full((4,), 0.5))


def test_fp32_gradients_on_fp16_weights_are_not_rounded():
    in_grad, beside = (FP8AdamW([torch.zeros(64, 64).half().requires_grad_()], eps=1e-12) for _ in range(2))
    (a,), (b,) = in_grad.param_groups[0]["params"], beside.param_groups[0]["params"]
    a.grad_dtype = torch.float32
    a.grad = torch.full((64, 64), 1e-9)
    b.grad, beside.gradients = torch.zeros_like(b), {b: a.grad}
    in_grad.step()
    beside.step()
    assert_same_bits(snapshot(beside), snapshot(in_grad))
    torch.testing.assert_close(precise(in_grad, a), torch.full((64, 64), -1e-3), rtol=2e-3, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offload_in_pieces_gives_the_same_bits(monkeypatch, device):
    monkeypatch.setattr(offload, "PIECE_SIZE", 1000)
    results = []
    for offloaded in (False, True):
        params = [torch.nn.Parameter(p.detach().to(device)) for p in mixed_parameters(torch.bfloat16)]
        optimizer = FP8AdamW(params, amsgrad=True, offload=offloaded)
        for _ in range(3):
            optimizer.gradients = {p: torch.randn(p.shape).to("cpu" if offloaded else device) for p in params}
            optimizer.step()
        results.append([{key: value.cpu() for key, value in one.items()} for one in snapshot(optimizer)])
    assert optimizer.state[params[0]]["rms"].is_cpu
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_overwritten_weight_wins_over_its_old_low_bits(dtype):
    optimizer = FP8AdamW([weight := parameter(64, 128, dtype=dtype)], lr=0.01)
    take_steps(optimizer, range(3))
    new = torch.randn(64, 128) * 10 ** (-8 * torch.rand(64, 128)) * (torch.rand(64, 128) < 0.7)
    new[0] = 1.0
    weight.data.copy_(new)
    optimizer.param_groups[0]["lr"] = 0.0
    take_steps(optimizer, range(3))
    assert torch.equal(weight, new.to(dtype))


def test_a_weight_cast_after_the_first_step_gains_low_bits():
    optimizer = FP8AdamW([weight := parameter(64, 128)])
    take_steps(optimizer, range(2))
    weight.data = weight.data.bfloat16()
    take_steps(optimizer, range(2))
    assert optimizer.state[weight]["step"] == 4 and optimizer.state[weight]["low_bits"].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_changes_nothing(dtype):
    ours, usual = FP8AdamW([a := parameter(64, 128)]), FP8AdamW([b := copy_of(a)])
    a.grad = b.grad = torch.randn(64, 128)
    for _ in range(2):
        usual.step()
        torch.set_default_dtype(dtype)
        try:
            ours.step()
        finally:
            torch.set_default_dtype(torch.float32)
    assert_same_bits(snapshot(ours), snapshot(usual))


def test_what_it_cannot_do_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="differentiated"):
        FP8AdamW([parameter(4)], differentiable=True)
    with pytest.raises(ValueError, match="learning rate"):
        FP8AdamW([parameter(4)], lr=-1)
    with pytest.raises(ValueError, match=r"float64.*torch\.optim\.Adam"):
        take_steps(FP8AdamW([parameter(4, dtype=torch.float64)]), range(1))
    optimizer = FP8AdamW([weight := parameter(4, 4)])
    weight.grad = torch.eye(4).to_sparse()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        optimizer.step()
    optimizer.gradients = {weight: torch.zeros(3, 4)}
    with pytest.raises(ValueError, match="shape"):
        optimizer.step()


def test_needs_neither_lightning_nor_triton():
    code = (
        "import sys, torch; sys.modules['lightning'] = sys.modules['triton'] = None; "
        "from fp8lightning import FP8AdamW; w = torch.ones(64, 64, requires_grad=True); "
        "w.sum().backward(); FP8AdamW([w]).step(); assert w.max() < 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
