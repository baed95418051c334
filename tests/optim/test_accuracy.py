"""FP8AdamW beside fp32 AdamW. `pytest -s` prints the figures in docs/optimizer.md."""

import pytest
import torch

from fp8lightning import FP8AdamW
from fp8lightning.ops.adam import read_moments
from tests.optim.helpers import precise, relative_error

SHAPE = (32, 128)


def compare(gradient, steps=1000, **options):
    """The error of the displacement, and the largest step as a multiple of AdamW's largest."""
    weights = [torch.zeros(SHAPE, requires_grad=True) for _ in range(2)]
    optimizers = [FP8AdamW(weights[:1], **options), torch.optim.AdamW(weights[1:], **options)]
    largest = [0.0, 0.0]
    for step in range(steps):
        grad = gradient(step)
        for index, (weight, optimizer) in enumerate(zip(weights, optimizers, strict=True)):
            before, weight.grad = weight.detach().clone(), grad
            optimizer.step()
            largest[index] = max(largest[index], (weight - before).abs().max().item())
    error, step = relative_error(*weights), largest[0] / largest[1]
    print(f" displacement off by {error:.1%}, largest step {step:.2f} times AdamW's")
    return error, step


@pytest.mark.parametrize(
    ("size", "decades", "limit"), [(1, 0, 0.05), (1e-9, 0, 0.05), (1, 3, 0.15), (1, 6, 0.35)]
)
def test_displacement_on_pure_noise(size, decades, limit):
    sizes = size * 10 ** (-decades * torch.rand(SHAPE))
    error, step = compare(lambda _: sizes * torch.randn(SHAPE))
    assert error < limit and step < 2


def test_steady_gradients_of_many_sizes():
    grad = 10 ** (-3 * torch.rand(SHAPE)) * torch.randn(SHAPE).sign()
    error, step = compare(lambda _: grad)
    assert error < 0.15 and step < 2


@pytest.mark.parametrize("used", [(32, 1), SHAPE], ids=["rows", "entries"])
def test_rarely_used(used):
    sizes = 10 ** (-3 * torch.rand(SHAPE))
    error, step = compare(lambda _: sizes * torch.randn(SHAPE) * (torch.rand(used) < 0.01))
    assert error < 0.15 and step < 2


def test_entries_follow_their_own_gradients_down():
    """Rounded to nearest, a moment that decays by less than a code would stay where it is."""
    sizes, quiet = 10 ** (-3 * torch.rand(SHAPE)), torch.rand(SHAPE) < 0.5
    weight = torch.zeros(SHAPE, requires_grad=True)
    optimizer = FP8AdamW([weight], betas=(0.9, 0.99))
    for step in range(400):
        if step == 100:
            rms_before = read_moments(optimizer.state[weight])[1]
        weight.grad = sizes * torch.randn(SHAPE) * (~quiet if step >= 100 else 1)
        optimizer.step()
    momentum, rms = read_moments(optimizer.state[weight])
    assert (rms / rms_before)[quiet].median() == pytest.approx(0.99**150, rel=0.1)
    assert not momentum[quiet].any()


def test_a_spike_gives_its_neighbours_no_large_step():
    def gradient(step):
        grad = 1e-4 * torch.randn(SHAPE)
        grad[:, 0] *= 1e18 if step == 20 else 1
        return grad

    assert compare(gradient, steps=100)[1] < 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [SHAPE, (512,)])
def test_16_bit_weights_keep_small_updates(dtype, shape):
    weight = torch.full(shape, 1.5, dtype=dtype, requires_grad=True)
    optimizer = FP8AdamW([weight], lr=1e-5, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    for _ in range(500):
        optimizer.step()
    moved = 1.5 - precise(optimizer, weight)
    assert moved.mean() == pytest.approx(5e-3, rel=0.01)
    assert moved.std() < 4e-4
    assert (weight < 1.5).float().mean() > 0.99
