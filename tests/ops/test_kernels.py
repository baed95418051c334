"""Every kernel against its definition: on the GPU, or compiled for sm_90 and interpreted."""

import copy
import re
from unittest import mock

import pytest
import torch
from torch import nn

from fp8lightning import FP8AdamW, convert
from fp8lightning.layers.mlp import ACTIVATIONS
from fp8lightning.ops import cast_kernel
from fp8lightning.ops.accumulate import add_into, scaled
from fp8lightning.ops.cast import cast, cast_again, cast_gradient, evaluate
from fp8lightning.ops.cast_check import assert_is_cast_of
from fp8lightning.ops.dispatch import KernelMismatchError, dry_run
from fp8lightning.ops.fp8 import E4M3, E5M2, transposed_only
from fp8lightning.ops.producers import cross_entropy as cross_entropy_module
from fp8lightning.ops.producers.base import Producer
from fp8lightning.ops.producers.cross_entropy import cross_entropy
from fp8lightning.ops.producers.rms_norm import RMS_NORM, rms_norm_backward
from fp8lightning.ops.producers.rope import QKV_GRAD, rope
from fp8lightning.ops.producers.stack import STACK
from fp8lightning.ops.quantizer import Quantizer
from tests.kernel_harness import kernel_device, machine_code, simulated_gpu

SHAPES = [(1, 1), (7, 50), (128, 256), (65, 127)]
ACTIVATED = {each.name: each for f in ACTIVATIONS for each in (f.plain, f.gated)}
CASES = [
    *("stack", "stack of three", "rms_norm", "rms_norm with rstd", "softmax_grad"),
    *("qkv_grad", "qkv_grad without rope", *ACTIVATED, *(f"{name}_grad" for name in ACTIVATED)),
]


@pytest.fixture
def device():
    with kernel_device() as device:
        yield device


def case(name, height, width, device, dtype=torch.bfloat16):
    """A producer, and inputs for it."""

    def normal(*shape):
        return torch.randn(shape, device=device).to(dtype)

    producer = Producer.by_name[name.split()[0]]
    if producer is QKV_GRAD:
        size, batch = min(64, 2 * (width // 8 + 1)), 2 - height % 2
        length = height // batch
        # Attention gives its gradients in either order of heads and tokens.
        q, k = normal(batch, length, 4, size), normal(batch, 2, length, size).transpose(1, 2)
        angles = (None, None) if "without" in name else normal(2, 1 + (height == 128), length, size)
        return producer, [q, k, normal(batch, length, 2, size), *angles]
    if activated := ACTIVATED.get(name.removesuffix("_grad")):
        x = normal(height, width * (2 if activated.gated else 1)) * 2
        return producer, [x] if producer is activated else [x, normal(height, width)]
    logits, rstd = normal(height, width) * 3, torch.rand(height, device=device) + 0.5
    return producer, {
        "stack": [normal(height, 2 * width)[:, 1::2]],
        "stack of three": [normal(height, width), normal(3, width) * 5, normal(height + 1, width)],
        "rms_norm": [normal(height, width), normal(width), None, 1e-5],
        "rms_norm with rstd": [normal(height, width), normal(width), rstd, 1e-5],
        "softmax_grad": [
            logits,
            torch.randint(-1, width, (height,), device=device),
            logits.float().logsumexp(1),
        ],
    }[name]


def test_every_producer_has_a_case():
    assert {name.split()[0] for name in CASES} == Producer.by_name.keys()


@pytest.mark.parametrize("name", CASES)
def test_casts_match_their_definitions_whether_or_not_the_guess_holds(name, device):
    # The activations differ in one function, so one of them covers the sizes.
    for shape in SHAPES if "gelu" not in name else SHAPES[1:2]:
        quantizer = Quantizer("", "input", E5M2 if "grad" in name else E4M3)
        producer, inputs = case(name, *shape, device)
        for _ in range(2):
            assert_is_cast_of(cast(quantizer, producer, inputs), producer, inputs, 3)
            quantizer.guesses.advance()


@pytest.mark.parametrize("name", CASES)
def test_some_rows_of_the_inputs_give_those_rows_of_the_matrix(name):
    producer, inputs = case(name, 14, 20, "cpu")
    values = producer.values(inputs)
    assert values.shape == producer.shape(inputs)
    for rows in (slice(0, 3), slice(5, len(values))):
        torch.testing.assert_close(producer.values(producer.for_rows(inputs, rows)), values[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_single_layouts_and_given_scales(dtype, device):
    quantizer, (_, inputs) = Quantizer("", "input", E4M3), case("rms_norm with rstd", 70, 48, device, dtype)
    first = cast(quantizer, RMS_NORM, inputs, data_t=False)
    again = cast_again(quantizer, RMS_NORM, inputs, first.scale, False, True)
    assert first.data_t is None and again.data is None
    assert_is_cast_of(first, RMS_NORM, inputs, 3)
    assert torch.equal(first.dequantized(), again.dequantized())


@pytest.mark.parametrize("name", ["silu_grad", "gated_silu_grad"])
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_one_pass_gives_a_gradient_its_column_sums_and_the_activation(name, shape, device):
    producer, inputs = case(name, *shape, device)
    scale = cast(Quantizer("", "input", E4M3), producer.byproduct, inputs[:1], data_t=False).scale
    grad, activated, sums = cast_gradient(
        Quantizer("", "gradient", E5M2), producer, inputs, True, True, True, scale
    )
    assert_is_cast_of(grad, producer, inputs, 3)
    assert_is_cast_of(transposed_only(activated, scale), producer.byproduct, inputs[:1], 3)
    torch.testing.assert_close(sums, producer.values(inputs).sum(0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("role", ["input", "weight"])
def test_a_guess_is_kept_only_if_it_clips_nothing_and_wastes_little(role, device):
    x = torch.randn(20, 32, device=device)
    for factor, holds in [(1, True), (2, True), (4, False), (1 / 4, True), (1 / 8, False), (1e30, False),
                          (1e-30, False)]:  # fmt: skip
        quantizer = Quantizer("", role, E4M3)
        first = cast(quantizer, STACK, [x])
        quantizer.guesses.advance()
        result = cast(quantizer, STACK, [x * factor])
        assert_is_cast_of(result, STACK, [x * factor], spare_bits=3 if holds and role == "input" else 0)
        if holds and role == "input":
            assert result.scale == 2 * first.scale


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(
    ("role", "huge", "zero", "flushed"),
    [
        *[("gradient", 0, 0, False), ("gradient", 4, 0, True), ("gradient", 4, 80, True)],
        *[
            ("gradient", 60, 0, False),
            ("input", 4, 96, False),
            ("input", 90, 0, True),
            ("input", 98, 0, False),
        ],
    ],
)
def test_a_cast_raises_its_flag_if_it_flushes_too_many_rows(role, huge, zero, flushed, dtype):
    def flags(device):
        quantizer = Quantizer("", role, dtype)
        for each in (torch.ones_like(x), x):  # a guess from ordinary values
            quantizer.guesses.advance()
            cast(quantizer, STACK, [each.to(device)])
        return quantizer.guesses.flags(torch.device(device)).tolist()

    x = torch.randn(100, 300)
    x[:huge], x[100 - zero :] = -1e12, 0
    with kernel_device() as device:
        assert flags(device) == [flushed]
    assert flags("cpu") == [flushed]


def test_some_tiny_rows_of_an_ordinary_input_such_as_paddings_raise_no_flag(device):
    x = torch.randn(100, 128)
    x[:30] *= 1e-9
    for each in ("cpu", device):
        quantizer = Quantizer("", "input", E4M3)
        cast(quantizer, STACK, [x.to(each)])
        assert not quantizer.guesses.flags(torch.device(each)).any()


def test_a_row_that_grows_too_slowly_to_spoil_a_guess_is_noticed_too(device):
    quantizer, x = Quantizer("", "input", E4M3), torch.randn(16, 16, device=device)
    for _ in range(65):
        x[0] *= 1.3
        cast(quantizer, STACK, [x])
        quantizer.guesses.advance()
    assert quantizer.guesses.flags(x.device).tolist() == [1]


def optimizer_step():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


@pytest.mark.parametrize("optimizers", [1, 2])
def test_guesses_change_at_an_optimizer_step_and_not_before(optimizers, device):
    quantizer, x = Quantizer("", "input", E4M3), torch.randn(20, 32, device=device)
    first = cast(quantizer, STACK, [x])
    cast(quantizer, STACK, [2 * x])
    assert cast(quantizer, STACK, [x]).scale == first.scale
    for _ in range(optimizers):
        optimizer_step()
    assert cast(quantizer, STACK, [x]).scale == 4 * first.scale  # the guess for 2 x, with a bit to spare


def test_each_conversion_and_each_copy_has_guesses_of_its_own():
    def guesses(model):
        (shared,) = {layer.fp8_engine.matrix.input.guesses for layer in model}
        return shared

    first, second = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    conversions = [convert(model, keep_ends=False) for model in (first, second)]
    assert [guesses(first), guesses(second)] == [each.backend.guesses for each in conversions]
    assert len({guesses(model) for model in (first, second, copy.deepcopy(first), copy.deepcopy(first))}) == 4


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values_stay_non_finite_and_do_not_spoil_later_casts(bad, device):
    quantizer, x = Quantizer("", "input", E4M3), torch.randn(70, 144, device=device)
    cast(quantizer, STACK, [x])
    quantizer.guesses.advance()
    spoilt = x.clone()
    spoilt[69, 3] = bad
    result = cast(quantizer, STACK, [spoilt])
    assert (
        result.scale.isnan() and result.data.float()[69, 3].isnan() and result.data_t.float()[3, 69].isnan()
    )
    quantizer.guesses.advance()
    assert_is_cast_of(cast(quantizer, STACK, [x]), STACK, [x], 3)
    assert cast(quantizer, STACK, [0 * x]).dequantized().eq(0).all()


def test_a_cast_that_is_interrupted_leaves_no_amax_to_the_next(device):
    quantizer, x = Quantizer("", "input", E4M3), torch.randn(20, 32, device=device)
    cast(quantizer, STACK, [x])
    before_verify = mock.patch.object(cast_kernel, "min", side_effect=KeyboardInterrupt, create=True)
    with before_verify, pytest.raises(KeyboardInterrupt):
        cast(quantizer, STACK, [x * 1e9])
    assert_is_cast_of(cast(quantizer, STACK, [x]), STACK, [x], 0)


@pytest.mark.parametrize("name", ["rms_norm", "softmax_grad"])
def test_high_precision_outputs(name, device):
    for shape in SHAPES:
        producer, inputs = case(name, *shape, device)
        assert_same(evaluate(producer, inputs, torch.bfloat16), producer.values(inputs).bfloat16())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 2), (7, 50), (300, 64), (9, 2304)])
@pytest.mark.parametrize("with_skip", [False, True])
def test_the_norms_backward_pass(shape, with_skip, device):
    _, (x, weight, _, eps) = case("rms_norm", *shape, device)
    args = torch.randn_like(x), x, weight, torch.randn_like(x) if with_skip else None, eps
    assert_same(rms_norm_backward(*args), rms_norm_backward.__wrapped__(*args))


@pytest.mark.parametrize("size", [6, 64, 80])
@pytest.mark.parametrize("backward", [False, True])
def test_rope_in_place_and_between_strided_tensors(size, backward, device):
    for angle_batch in (1, 2):
        cos, sin = torch.randn(2, angle_batch, 3, size, device=device)
        x = torch.randn(2, 20, 3, size, device=device).bfloat16().transpose(1, 2)
        expected = rope.__wrapped__(x, cos, sin, torch.empty_like(x), backward)
        joined = torch.zeros(2, 3, 23, size, device=device, dtype=torch.bfloat16)
        rope(x, cos, sin, joined[:, :, 1:21], backward)
        assert_same(joined[:, :, 1:21], expected)
        assert not joined[:, :, :1].any() and not joined[:, :, 21:].any()
        assert_same(rope(x, cos, sin, x, backward), expected)


@pytest.mark.parametrize("width", [1, 50, 9000])
def test_cross_entropy(width, device):
    logits = (torch.randn(4, width, device=device) * 30).bfloat16()
    logits[0, 1:], targets = -torch.inf, torch.tensor([0, width - 1, width // 2, -1], device=device)
    expected = nn.functional.cross_entropy(logits.float(), targets, ignore_index=-1, reduction="none")
    torch.testing.assert_close(cross_entropy(logits, targets), (expected, logits.float().logsumexp(1)))
    logits[1, 0], logits[2, -1] = torch.nan, torch.inf
    assert cross_entropy(logits, targets)[0].isfinite().tolist() == [True, False, False, True]


@pytest.mark.parametrize("shape", [(3, 5), (48, 129), (67, 67)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_adding_into_a_float32_sum(shape, dtype, device):
    total, part = torch.randn(shape, device=device), torch.randn(shape, device=device).to(dtype)
    expected, factor = total + part, torch.tensor(1 / 3, device=device)
    add_into(total, part)
    assert torch.equal(total, expected)
    add_into(total, part, factor)
    torch.testing.assert_close(total, expected + part.float() / 3)
    torch.testing.assert_close(scaled(part, factor, torch.float32), part.float() / 3)


def test_a_kernel_that_garbles_its_transposed_output_stops_the_run(device):
    def miscompiled(matrix, *others):
        matrix.data_t.view(torch.uint8)[5, 5] ^= 1
        return right(matrix, *others)

    right, x = cast_kernel.Outputs, torch.randn(32, 32, device=device)
    with mock.patch.object(cast_kernel, "Outputs", miscompiled):
        for _ in range(2):
            with pytest.raises(KernelMismatchError, match=r"(?s)disagrees.*1 of \d+ values"):
                cast(Quantizer("", "input", E4M3), STACK, [x])


def test_a_wrong_row_kernel_stops_the_run(device):
    with (
        mock.patch.object(cross_entropy_module, "dense", lambda x: x.flip(0)),
        pytest.raises(KernelMismatchError, match="cross_entropy"),
    ):
        cross_entropy(torch.randn(2, 33, device=device), torch.zeros(2, dtype=torch.long, device=device))


def test_first_use_checks_leave_the_random_generator_alone(device):
    x = torch.randn(4, 16, device=device)
    before = torch.get_rng_state()
    cast(Quantizer("", "input", E4M3), STACK, [x])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_dry_run_counts_the_tensors_in_tuples_and_nothing_for_a_verification():
    parts, launches = [torch.empty(rows, 32, dtype=torch.bfloat16) for rows in (64, 16, 16)], []
    with dry_run(lambda *launch: launches.append(launch)):
        cast(Quantizer("", "weight", E4M3), STACK, parts)
    scalars = 4 + 12 + 16  # the scale, the workspace and the history
    assert launches == [("stack", 96 * 32 * (2 + 1 + 1) + scalars), ("verify", 0)]


@pytest.mark.parametrize("name", CASES)
def test_one_vectorized_binary_serves_every_token_count(name):
    with simulated_gpu(interpret=False) as launched:
        for height in (1, 256, 1001):
            cast(Quantizer("", "input", E4M3), *case(name, height, 2048, "cpu"), data_t=name != "rms_norm")
    assert len({kernel.hash for kernel in launched}) == 2  # guess and verify
    instructions, registers, stack = machine_code(launched[0])
    narrow = [each for each in instructions if re.match(r"(LDG|STG).*\.[US](8|16)", each)]
    assert len(narrow) <= 1 and registers <= 192 and stack == 0  # the norm's weight may be read by entry


@pytest.mark.parametrize("capability", [89, 90, 100])
def test_every_card_rounds_once_on_the_way_to_fp8(capability):
    """Before release 3.9, Triton went through fp16 on an Ada card, and so failed the first-use check."""
    with simulated_gpu(interpret=False, capability=capability) as launched:
        for dtype in (E4M3, E5M2):
            cast(Quantizer("", "input", dtype), STACK, [torch.empty(16, 16, dtype=torch.bfloat16)])
        weight = torch.zeros(64, 128, requires_grad=True)
        weight.grad = torch.zeros_like(weight)
        FP8AdamW([weight]).step()
    for kernel in launched:
        assert set(re.findall(r"cvt\.\S*\.e[45]m[23]x2\.(\w+)", kernel.asm["ptx"])) == {"f32"}
