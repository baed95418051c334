import copy
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

from fp8lightning import convert
from fp8lightning.ops.observers import observing
from tests.models import error, gradients, mlp

BACKENDS = pytest.mark.parametrize("backend", ["native", "torchao"])


def twins(model, **options):
    converted = copy.deepcopy(model)
    convert(converted, keep_ends=False, **options)
    return model, converted


def run(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y))
    return y, x.grad, *gradients(model)


@BACKENDS
@pytest.mark.parametrize("kind", [nn.Linear, lambda i, o: Conv1D(o, i), lambda i, o: nn.Linear(i, o, False)])
@pytest.mark.parametrize("shape", [(7, 50, 70), (2, 16, 64, 32), (50, 70)])
def test_output_and_gradients_are_within_fp8_rounding(backend, kind, shape):
    plain, fp8 = twins(kind(*shape[-2:]), backend=backend)
    x = torch.randn(shape[:-1])
    results = list(zip(run(fp8, x), run(plain, x), strict=True))
    for actual, expected in results:
        assert actual.shape == expected.shape and error(actual, expected) < 0.1
    assert results[0][0].is_contiguous()
    assert all(error(*pair) > 0.01 for pair in results[:3])  # so it did run in FP8


def test_padding_adds_nothing_to_the_gradient():
    """Small integers are exact in FP8."""
    plain = nn.Linear(50, 70)
    plain.weight.data = torch.randint(-3, 4, (70, 50)).float()
    plain, fp8 = twins(plain)
    x, grad = torch.randint(-3, 4, (7, 50)).float().requires_grad_(), torch.randint(-3, 4, (7, 70)).float()
    expected, actual = (torch.autograd.grad(m(x), [x, *m.parameters()], grad) for m in (plain, fp8))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_e4m3_gradients_are_closer_than_e5m2():
    plain, x = nn.Linear(64, 64), torch.randn(64, 64)
    expected = run(copy.deepcopy(plain), x)[1]
    e4m3, e5m2 = (error(run(twins(plain, grad_format=f)[1], x)[1], expected) for f in ("e4m3", "e5m2"))
    assert e4m3 < 0.75 * e5m2


@BACKENDS
def test_no_tokens(backend):
    _, fp8 = twins(nn.Linear(50, 70), backend=backend)
    y, _, weight_grad, _ = run(fp8, torch.randn(2, 0, 50))
    assert y.shape == (2, 0, 70) and not weight_grad.any()


@BACKENDS
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_non_finite_input_gives_a_non_finite_output(backend, bad):
    x = torch.randn(4, 32)
    x[1, 2] = bad
    assert not twins(nn.Linear(32, 32), backend=backend)[1](x)[1].isfinite().any()


@BACKENDS
def test_the_output_may_be_changed_in_place(backend):
    plain, fp8 = twins(nn.Sequential(nn.Linear(32, 48, bias=False), nn.ReLU(inplace=True)), backend=backend)
    x = torch.randn(2, 5, 32)
    assert error(run(fp8, x)[2], run(plain, x)[2]) < 0.3


def test_an_input_of_the_wrong_width_is_refused_although_padding_would_fit_it():
    with pytest.raises(RuntimeError, match="takes 50 features, but its input has 52"):
        twins(nn.Linear(50, 16))[1](torch.randn(3, 52))


def test_a_gradient_penalty_is_refused_rather_than_dropped():
    x = torch.randn(4, 32, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"create_graph.*exclude"):
        torch.autograd.grad(twins(nn.Linear(32, 1))[1](x).sum(), x, create_graph=True)


def test_only_fp8_activations_are_saved():
    _, fp8 = twins(nn.Linear(32, 48))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fp8(torch.randn(160, 32))
    assert [(t.dtype, t.shape) for t in saved if 160 in t.shape] == [(torch.float8_e4m3fn, (32, 160))]


@BACKENDS
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_checkpointing_and_backward_outside_autocast_change_nothing(backend, reentrant, dtype):
    _, plain = twins(mlp(), backend=backend)
    recomputed, x = copy.deepcopy(plain), torch.randn(9, 24, requires_grad=True)
    with torch.autocast("cpu", dtype):
        outputs = plain(x), checkpoint(recomputed, x, use_reentrant=reentrant)
    for y in outputs:
        assert y.dtype == dtype
        y.float().square().sum().backward()
    assert {g.dtype for g in (x.grad, *gradients(plain))} == {torch.float32}
    torch.testing.assert_close(gradients(recomputed), gradients(plain), rtol=0, atol=0)


def test_selective_checkpointing_that_keeps_the_matmuls_changes_nothing():
    _, plain = twins(mlp())
    recomputed, x = copy.deepcopy(plain), torch.randn(16, 24)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    plain(x).sum().backward()
    checkpoint(recomputed, x, use_reentrant=False, context_fn=contexts).sum().backward()
    torch.testing.assert_close(gradients(recomputed), gradients(plain), rtol=0, atol=0)


def test_a_nested_tensor_is_multiplied_in_high_precision():
    plain, fp8 = twins(nn.Linear(8, 8))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    assert torch.equal(fp8(x).values(), plain(x).values())


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten._scaled_mm.default):
            self.calls.append(args)
        return func(*args, **kwargs or {})


def test_a_frozen_weight_costs_no_gradient_matmul():
    _, fp8 = twins(nn.Linear(32, 32).requires_grad_(False))
    with Matmuls() as seen:
        run(fp8, torch.randn(4, 32))
    assert len(seen.calls) == 2 and fp8.weight.grad is None


class TestWeightCache:
    def casts_of_weights(self, work):
        roles = Counter()
        with observing(lambda quantizer, *_: roles.update([quantizer.role])):
            work()
        return roles["weight"]

    @pytest.mark.parametrize(("cache_weights", "expected"), [(True, 4), (False, 12)])
    def test_each_weight_is_cast_once_a_window_with_the_same_result(self, cache_weights, expected):
        model, x = mlp(), torch.randn(5, 24)
        uncached = twins(model)[1]
        conversion = convert(model, keep_ends=False, cache_weights=cache_weights)
        with conversion.cached_weights():
            assert self.casts_of_weights(lambda: [run(model, x) for _ in range(3)]) == expected
        [run(uncached, x) for _ in range(3)]
        torch.testing.assert_close(gradients(model), gradients(uncached), rtol=0, atol=0)

    @pytest.mark.parametrize("situation", ["next window", "no window", "no_grad", "frozen", "tracked change"])
    def test_a_changed_weight_is_never_missed(self, situation):
        model, x = nn.Linear(32, 32, bias=False).requires_grad_(situation != "frozen"), torch.randn(5, 32)
        conversion = convert(model, keep_ends=False, cache_weights=True, fp8_eval=True)
        conversion.set_caching(situation != "no window")
        before = model(x)
        (model.weight.detach() if situation == "tracked change" else model.weight.data).mul_(2)
        if situation == "next window":
            conversion.set_caching(False)
            conversion.set_caching(True)
        with torch.set_grad_enabled(situation != "no_grad"):
            assert torch.equal(model(x), 2 * before)

    def test_a_copy_does_not_carry_the_cache(self):
        model, x = nn.Linear(32, 32, bias=False), torch.randn(5, 32)
        with convert(model, keep_ends=False, cache_weights=True).cached_weights():
            before, twin = model(x), copy.deepcopy(model)
            twin(x)
            twin.weight.data.mul_(2)
            assert torch.equal(twin(x), 2 * before)
