import copy
import functools
import warnings

import pytest
import torch
from torch import optim

from fp8lightning import FP8AdamW
from fp8lightning.optim.master import keep_fp32_copies
from tests.optim.helpers import assert_same_bits, copy_of, parameter, snapshot, take_steps

SGD = functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1)


def wrapped(kind, params, **options):
    optimizer = kind(params, **options)
    keep_fp32_copies(optimizer)
    keep_fp32_copies(optimizer)
    return optimizer


@pytest.mark.parametrize(
    "kind", [SGD, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.NAdam, optim.Adafactor]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_and_resumes_as_on_fp32_weights(kind, dtype):
    params = [parameter(9, 5, dtype=dtype), parameter(3)]
    wide = kind(exact := [copy_of(param, torch.float32) for param in params], lr=1e-4)
    first = wrapped(kind, params, lr=1e-4)
    take_steps(first, range(5))
    resumed = wrapped(kind, params := [copy_of(param) for param in params])
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert resumed.param_groups[0]["params"][0] is params[0]
    take_steps(resumed, range(5, 10))
    take_steps(wide, range(10))
    torch.testing.assert_close(resumed.state[params[0]]["fp32_copy"], exact[0], rtol=1e-6, atol=0)
    assert torch.equal(params[0], exact[0].to(dtype))
    assert "fp32_copy" not in resumed.state[params[1]]


@pytest.mark.parametrize(("dtype", "grad_dtype"), [(torch.half, torch.float), (torch.float, torch.bfloat16)])
def test_gradients_of_another_dtype(dtype, grad_dtype):
    weight = torch.zeros(4, dtype=dtype, requires_grad=True)
    optimizer = wrapped(optim.Adam, [weight], lr=0.5, eps=1e-15)
    weight.grad_dtype = grad_dtype
    weight.grad = torch.full((4,), 1e-9, dtype=grad_dtype)
    optimizer.step()
    torch.testing.assert_close(weight, torch.full_like(weight, -0.5))


def test_closures_see_the_model_weights_as_often_as_they_are_called():
    weight, target = parameter(8, dtype=torch.bfloat16), torch.arange(8.0)
    optimizer = wrapped(optim.LBFGS, [weight])

    def closure():
        assert optimizer.param_groups[0]["params"][0] is weight
        optimizer.zero_grad()
        loss = (weight - target).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    torch.testing.assert_close(weight.float(), target, rtol=0, atol=0.05)


def test_an_error_in_the_closure_leaves_the_optimizer_as_it_was():
    optimizer = wrapped(SGD, [parameter(8, dtype=torch.bfloat16)])
    take_steps(optimizer, range(2))
    before = snapshot(optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers(scheduler_first):
    optimizer = optim.SGD([weight := torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)], lr=1.0)
    if not scheduler_first:
        keep_fp32_copies(optimizer)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 2**-5)
    keep_fp32_copies(optimizer)
    weight.grad = -torch.ones_like(weight)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            optimizer.step()
            scheduler.step()
    assert optimizer.state[weight]["fp32_copy"] == 1 + 2**-5 + 2**-10


def test_an_overwritten_weight_wins_over_its_copy():
    optimizer = wrapped(optim.SGD, [weight := parameter(8, dtype=torch.bfloat16)], lr=1e-4)
    take_steps(optimizer, range(2))
    kept = optimizer.state[weight]["fp32_copy"][4:].clone()
    weight.data[:4] = 7.0
    weight.grad.zero_()
    optimizer.step()
    assert torch.equal(optimizer.state[weight]["fp32_copy"], torch.cat([torch.full((4,), 7.0), kept]))


def test_makes_no_copy_that_is_not_needed():
    frozen = parameter(4, dtype=torch.bfloat16).requires_grad_(False)
    for optimizer in (wrapped(optim.SGD, [frozen]), wrapped(FP8AdamW, [copy_of(frozen)])):
        optimizer.step()
        assert not optimizer.state
