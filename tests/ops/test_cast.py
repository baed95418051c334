"""Properties of the casts' definitions, over seeded random cases."""

import random

import pytest
import torch

from fp8lightning.layers.mlp import ACTIVATIONS
from fp8lightning.ops.cast import cast, cast_again
from fp8lightning.ops.fp8 import E4M3, E5M2, quantize, scale_for
from fp8lightning.ops.matmul import scaled_matmul
from fp8lightning.ops.observers import observing
from fp8lightning.ops.producers.cross_entropy import SOFTMAX_GRAD
from fp8lightning.ops.producers.stack import STACK
from fp8lightning.ops.quantizer import Quantizer

MANTISSA_BITS = {E4M3: 3, E5M2: 2}
CASES = 500


def random_matrix(rng):
    """Any shape, magnitude, stride and dtype, with values six decades apart and some zeros."""
    height, width = rng.randint(1, 70), rng.randint(1, 70)
    values = torch.randn(2 * height, 2 * width + 1) * 10 ** (-6 * torch.rand(2 * height, 2 * width + 1))
    values = values * (torch.rand_like(values) > 0.1) * 10 ** rng.uniform(-30, 30)
    values = values.to(rng.choice([torch.float32, torch.bfloat16]))
    return rng.choice(
        [values[:height, :width].clone(), values[::2, 1::2], values.t(), values[:1].expand(3, -1)]
    )


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_value_is_rounded_to_a_nearest_fp8_value_and_none_is_clipped(dtype):
    rng, info = random.Random(0), torch.finfo(dtype)
    for _ in range(CASES):
        x = random_matrix(rng)
        result = cast(Quantizer("", "input", dtype), STACK, [x])
        height, width = x.shape
        assert result.data.is_contiguous() and result.data_t.is_contiguous()
        assert result.data.shape[0] % 16 == result.data.shape[1] % 16 == 0
        assert torch.equal(result.data.float(), result.data_t.float().t())
        back = result.dequantized().double()
        assert not back[height:].any() and not back[:, width:].any()
        half_step = x.double().abs().clamp(min=info.tiny * result.scale.item()) / 2 ** (
            MANTISSA_BITS[dtype] + 1
        )
        assert ((back[:height, :width] - x.double()).abs() <= half_step).all()
        assert torch.frexp(result.scale).mantissa == 0.5
        if x.abs().max() > 1e-33:  # below that, the scale stops at float32's largest
            assert info.max / 2 < x.double().abs().max() / result.scale <= info.max


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_non_finite_values_stay_non_finite(dtype, bad):
    rng = random.Random(1)
    for _ in range(CASES // 10):
        x = random_matrix(rng).clone()
        at = rng.randrange(x.shape[0]), rng.randrange(x.shape[1])
        x[at] = bad
        assert not cast(Quantizer("", "input", dtype), STACK, [x]).dequantized()[at].isfinite()


def test_zeros_stay_zeros_through_a_matmul():
    zeros = cast(Quantizer("", "gradient", E5M2), STACK, [torch.zeros(3, 5)])
    assert torch.equal(scaled_matmul(zeros, zeros, (3, 3), torch.float32, False), torch.zeros(3, 3))


def test_a_matmul_of_huge_by_tiny_values_is_exact_where_the_operands_are():
    a, b = torch.full((2, 40), 2.0**100), torch.full((3, 40), 2.0**-100)
    casts = (cast(Quantizer("", "input", E4M3), STACK, [x]) for x in (a, b))
    assert torch.equal(scaled_matmul(*casts, (2, 3), torch.float32, False), torch.full((2, 3), 40.0))


def test_casting_dequantized_values_again_changes_nothing():
    """FP8 weight gathering rests on this."""
    rng, quantizer = random.Random(2), Quantizer("", "weight", E4M3)
    for _ in range(CASES):
        x = random_matrix(rng)
        scale = scale_for(x.abs().max(), E4M3)
        gathered = (quantize(x, scale, E4M3).float() / scale).to(x.dtype)
        assert torch.equal(
            cast(quantizer, STACK, [gathered]).dequantized(), cast(quantizer, STACK, [x]).dequantized()
        )


@pytest.mark.parametrize("producer", [each for f in ACTIVATIONS for each in (f.plain, f.gated)], ids=str)
def test_an_activations_gradient_is_autograds(producer):
    x = (3 * torch.randn(5, 12)).requires_grad_()
    values = producer.values([x])
    grad = torch.randn_like(values)
    torch.testing.assert_close(producer.grad.values([x, grad]), torch.autograd.grad(values, x, grad)[0])


def test_the_softmax_gradient_is_autograds():
    logits, targets = torch.randn(5, 12, requires_grad=True), torch.tensor([3, -1, 0, 11, 5])
    loss = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
    actual = SOFTMAX_GRAD.values([logits, targets, logits.logsumexp(1)])
    torch.testing.assert_close(actual, torch.autograd.grad(loss, logits)[0])


def test_observers_see_each_cast_once_and_only_inside_the_context():
    quantizer, x, seen = Quantizer("layer", "input", E4M3), torch.randn(3, 5), []
    with observing(lambda *args: seen.append(args)):
        result = cast(quantizer, STACK, [x])
        cast_again(quantizer, STACK, [x], result.scale, True, True)
    cast(quantizer, STACK, [x])
    ((seen_by, values, after),) = seen
    assert (
        seen_by is quantizer and torch.equal(values, x) and torch.equal(after, result.dequantized()[:3, :5])
    )
