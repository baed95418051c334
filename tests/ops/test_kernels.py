"""Every kernel against its definition: on the GPU, or compiled for sm_90 and interpreted."""

import re
from unittest import mock

import pytest
import torch

from fp8lightning.ops import dispatch
from fp8lightning.ops.accumulate import add_into
from fp8lightning.ops.cast import cast, cast_swiglu_backward, evaluate
from fp8lightning.ops.fp8 import E4M3, E5M2
from fp8lightning.ops.norm import add_and_rstd, norm_backward
from fp8lightning.ops.rope import rotate
from fp8lightning.ops.site import Site, advance_guesses
from fp8lightning.ops.softmax import log_sum_exp
from fp8lightning.ops.values import VALUES
from tests.kernel_harness import kernel_device, simulated_gpu

SHAPES = [(1, 1), (7, 50), (128, 256), (65, 127)]


@pytest.fixture
def device():
    with kernel_device() as device:
        yield device


def inputs_for(op, height, width, device, dtype=torch.bfloat16):
    def normal(*shape):
        return torch.randn(shape, device=device).to(dtype)

    logits = normal(height, width) * 3
    return {
        "plain": [normal(height, 2 * width)[:, 1::2]],
        "joined": [normal(height, width), normal(3, width) * 5, normal(height + 1, width)],
        "norm": [normal(height, width), torch.rand(height, device=device) + 0.5, normal(width)],
        "swiglu": [normal(height, 2 * width) * 3],
        "swiglu_grad": [normal(height, 2 * width) * 3, normal(height, width)],
        "softmax_grad": [
            logits,
            logits.float().logsumexp(1),
            torch.randint(-1, width, (height,), device=device),
        ],
    }[op]


def assert_is_cast_of(*args, spare_bits=3):
    from fp8lightning.ops.kernels.cast_launch import assert_is_cast_of

    assert_is_cast_of(*args, spare_bits)


@pytest.mark.parametrize("case", ["joined", *VALUES])
def test_casts_match_their_definitions_whether_or_not_the_guess_holds(case, device):
    op = "plain" if case == "joined" else case
    for shape in SHAPES:
        site = Site("", "input", E5M2 if "grad" in op else E4M3)
        inputs = inputs_for(case, *shape, device)
        for _ in range(2):
            assert_is_cast_of(cast(site, op, *inputs), op, inputs)
            advance_guesses()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_single_layouts_and_given_scales(dtype, device):
    site, inputs = Site("", "input", E4M3), inputs_for("norm", 70, 48, device, dtype)
    first = cast(site, "norm", *inputs, columns=False)
    again = cast(site, "norm", *inputs, rows=False, scale=first.scale)
    assert first.columns is None and again.rows is None
    assert_is_cast_of(first, "norm", inputs)
    assert torch.equal(first.dequantized(), again.dequantized())


@pytest.mark.parametrize("shape", SHAPES)
def test_swiglu_backward_gives_both_casts(shape, device):
    gate_up, grad = inputs_for("swiglu_grad", *shape, device)
    sites = Site("", "gradient", E5M2), Site("", "input", E4M3)
    forward = cast(sites[1], "swiglu", gate_up)
    result, hidden = cast_swiglu_backward(*sites, gate_up, grad, forward.scale)
    assert_is_cast_of(result, "swiglu_grad", [gate_up, grad])
    assert_is_cast_of(hidden, "swiglu", [gate_up])


@pytest.mark.parametrize("role", ["input", "weight"])
def test_a_guess_is_kept_only_if_it_clips_nothing_and_wastes_little(role, device):
    x = torch.randn(20, 32, device=device)
    for factor, holds in [(1, True), (2, True), (4, False), (1 / 4, True), (1 / 8, False), (1e30, False),
                          (1e-30, False)]:  # fmt: skip
        site = Site("", role, E4M3)
        first = cast(site, "plain", x)
        advance_guesses()
        result = cast(site, "plain", x * factor)
        assert_is_cast_of(result, "plain", [x * factor], spare_bits=3 if holds and role == "input" else 0)
        if holds and role == "input":
            assert result.scale == 2 * first.scale


def test_guesses_change_at_an_optimizer_step_and_not_before(device):
    site, x = Site("", "input", E4M3), torch.randn(20, 32, device=device)
    first = cast(site, "plain", x)
    cast(site, "plain", 2 * x)
    assert cast(site, "plain", x).scale == first.scale
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    assert cast(site, "plain", x).scale == 4 * first.scale


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values_stay_non_finite_and_do_not_spoil_later_casts(bad, device):
    site, x = Site("", "input", E4M3), torch.randn(70, 144, device=device)
    cast(site, "plain", x)
    advance_guesses()
    spoilt = x.clone()
    spoilt[69, 3] = bad
    result = cast(site, "plain", spoilt)
    assert (
        result.scale.isnan() and result.rows.float()[69, 3].isnan() and result.columns.float()[3, 69].isnan()
    )
    advance_guesses()
    assert_is_cast_of(cast(site, "plain", x), "plain", [x])
    assert cast(site, "plain", 0 * x).dequantized().eq(0).all()


@pytest.mark.parametrize("op", ["norm", "softmax_grad"])
def test_wide_outputs(op, device):
    for shape in SHAPES:
        inputs = inputs_for(op, *shape, device)
        assert_same(evaluate(op, *inputs, dtype=torch.bfloat16), VALUES[op](*inputs).bfloat16())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (7, 50), (300, 64), (9, 2304)])
@pytest.mark.parametrize("with_skip", [False, True])
def test_norm_kernels(shape, with_skip, device):
    x, rstd, gain = inputs_for("norm", *shape, device)
    grad, skip = torch.randn_like(x), torch.randn_like(x) if with_skip else None
    assert_same(add_and_rstd(x, skip, 1e-5), add_and_rstd.__wrapped__(x, skip, 1e-5))
    assert_same(
        norm_backward(grad, x, rstd, gain, skip), norm_backward.__wrapped__(grad, x, rstd, gain, skip)
    )


@pytest.mark.parametrize("size", [6, 64, 80])
@pytest.mark.parametrize("backward", [False, True])
def test_rotation_in_place_and_between_strided_tensors(size, backward, device):
    for angle_batch in (1, 2):
        cos, sin = torch.randn(2, angle_batch, 3, size, device=device)
        x = torch.randn(2, 20, 3, size, device=device).bfloat16().transpose(1, 2)
        expected = rotate.__wrapped__(x, cos, sin, torch.empty_like(x), backward)
        joined = torch.zeros(2, 3, 23, size, device=device, dtype=torch.bfloat16)
        rotate(x, cos, sin, joined[:, :, 1:21], backward)
        assert_same(joined[:, :, 1:21], expected)
        assert not joined[:, :, :1].any() and not joined[:, :, 21:].any()
        assert_same(rotate(x, cos, sin, x, backward), expected)


@pytest.mark.parametrize("width", [1, 50, 9000])
def test_log_sum_exp(width, device):
    logits = (torch.randn(4, width, device=device) * 30).bfloat16()
    logits[0, 1:] = -torch.inf
    torch.testing.assert_close(log_sum_exp(logits), logits.float().logsumexp(1))
    logits[1, 0], logits[2, -1] = torch.nan, torch.inf
    assert log_sum_exp(logits).isfinite().tolist() == [True, False, False, True]


@pytest.mark.parametrize("shape", [(3, 5), (48, 129), (67, 67)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_adding_into_a_float32_sum(shape, dtype, device):
    total, part = torch.randn(shape, device=device), torch.randn(shape, device=device).to(dtype)
    expected = total + part
    add_into(total, part)
    assert torch.equal(total, expected)


def test_a_kernel_that_garbles_its_transposed_output_stops_the_run(device):
    from fp8lightning.ops.kernels import cast_launch

    def miscompiled(modes, op, inputs, out, out_t, *args):
        launch(modes, op, inputs, out, out_t, *args)
        out_t.view(torch.uint8)[5, 5] ^= 1

    launch, x = cast_launch._launch, torch.randn(32, 32, device=device)
    with (
        mock.patch.object(cast_launch, "_launch", miscompiled),
        mock.patch.object(dispatch, "_checked", set()),
    ):
        for _ in range(2):
            with pytest.raises(dispatch.KernelMismatchError, match=r"(?s)disagrees.*1 of \d+ values"):
                cast(Site("", "input", E4M3), "plain", x)


def test_a_wrong_row_kernel_stops_the_run(device):
    from fp8lightning.ops.kernels import softmax

    with (
        mock.patch.object(softmax, "log_sum_exp", lambda logits: logits.float().amax(1)),
        pytest.raises(dispatch.KernelMismatchError, match="log_sum_exp"),
    ):
        log_sum_exp(torch.randn(2, 33, device=device))


def test_first_use_checks_leave_the_random_generator_alone(device):
    x = torch.randn(4, 16, device=device)
    before = torch.get_rng_state()
    with mock.patch.object(dispatch, "_checked", set()):
        cast(Site("", "input", E4M3), "plain", x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("op", VALUES)
def test_one_vectorized_binary_serves_the_check_and_every_token_count(op):
    with simulated_gpu(interpret=False) as launched:
        for shape in [(69, 144), (1, 2048), (256, 2048), (1001, 2048)]:
            cast(Site("", "input", E4M3), op, *inputs_for(op, *shape, "cpu"))
    assert len({kernel.hash for kernel in launched}) == 2  # guess and verify
    ptx = launched[0].asm["ptx"]
    assert re.search(r"ld\.global\.v4\.b32", ptx) and "cvt.rn.satfinite.e4m3x2.f32" in ptx
    assert not re.search(r"st\.global\.b(8|16)\b", ptx)
