"""Seeded random shapes, strides, dtypes and magnitudes, against Adam in float64."""

import random

import pytest
import torch

from fp8lightning import FP8AdamW
from fp8lightning.ops.adam import read_moments
from fp8lightning.ops.adam_format import join_weight, split_weight
from tests.optim.helpers import precise, relative_error

LR = 0.01


def strided(values, rng):
    """The same values: dense, with their dimensions stored in reverse, or with gaps."""
    match rng.randrange(3) if values.ndim else 0:
        case 0:
            return values.clone()
        case 1:
            order = list(reversed(range(values.ndim)))
            return values.permute(order).contiguous().permute(order)
    return torch.stack([values, values], -1)[..., 0]


def draw_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = rng.choice([64, 65, 127, 128, 129, 256, rng.randrange(64, 700)])
    coded = [(4096 // width + rng.randrange(1, 9), width), (rng.randrange(23, 40), 20, 3, 3), (1, 4099)]
    shape = rng.choice([*coded, *coded, (rng.randrange(1, 300),), (200, 33), ()])
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    weight = strided(torch.randn(shape).to(dtype), rng).requires_grad_()
    sizes = 10 ** (rng.choice([-28, 29, rng.uniform(-28, 29)]) - 2 * torch.rand(shape))
    if shape:
        sizes *= (torch.rand(shape) < rng.choice([1, 0.5])) & (
            torch.rand(shape[:1] + (1,) * (len(shape) - 1)) < 0.9
        )
    return rng, weight, sizes


@pytest.mark.parametrize("seed", range(150))
def test_any_weight_and_magnitude(seed):
    rng, weight, sizes = draw_case(seed)
    start = weight.detach().double()
    exact = start.clone().requires_grad_()
    options = {"lr": LR, "eps": 1e-35, "weight_decay": 0, "amsgrad": rng.random() < 0.3}
    ours, theirs = FP8AdamW([weight], **options), torch.optim.AdamW([exact], **options)
    for _ in range(5):
        grad = sizes * (torch.randn(weight.shape) + 1)
        ours.gradients, exact.grad = {weight: strided(grad, rng)}, grad.double()
        ours.step()
        theirs.step()
    momentum, rms = read_moments(ours.state[weight])
    live, moved = sizes > 0, precise(ours, weight).double() - start
    assert torch.equal(rms > 0, live), "a live entry never rounds to zero, and a dead one stays there"
    assert not moved[~live].any() and not momentum[~live].any()
    if live.any():
        assert relative_error(moved, exact - start) < 0.05
        ratio = (rms.double() / theirs.state[exact]["exp_avg_sq"].sqrt())[live]
        assert ratio.min() > 0.75 and ratio.max() < 1.3


@pytest.mark.parametrize("seed", range(150, 200))
def test_a_non_finite_gradient_spoils_its_own_entry_for_good_and_no_other(seed):
    rng, weight, sizes = draw_case(seed)
    optimizer = FP8AdamW([weight], lr=LR, amsgrad=rng.random() < 0.3)
    bad = torch.rand(weight.shape) < rng.choice([0.01, 0.5, 1])
    for step in range(4):
        grad = sizes * torch.randn(weight.shape)
        if step == 1:
            grad[bad] = rng.choice([torch.inf, -torch.inf, torch.nan])
        optimizer.gradients = {weight: grad}
        optimizer.step()
        for values in (weight, *read_moments(optimizer.state[weight])):
            assert torch.equal(~values.isfinite(), bad & (step >= 1))


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, 2**-15), (torch.float16, 2**-18)])
def test_every_16_bit_weight_with_any_low_bits(dtype, precision):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)
    finite = weight.isfinite()
    for low in (-128, -127, -1, 0, 1, 127):
        joined = join_weight(weight, torch.full(weight.shape, low, dtype=torch.int8))
        again, _ = split_weight(joined, dtype, torch.randint(2**31, weight.shape, dtype=torch.int32))
        assert torch.equal(again[finite], weight[finite])
        assert not again[weight.isnan()].isfinite().any()

    values = torch.randn(10_000) * 10 ** (8 * torch.rand(10_000) - 4)
    rounded = join_weight(*split_weight(values, dtype, torch.randint(2**31, values.shape, dtype=torch.int32)))
    torch.testing.assert_close(rounded, values, rtol=precision, atol=2**-32)
