"""On one device the matmuls add to the gradients' sums themselves. No one may be able to tell."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from fp8lightning import FP8DDPStrategy, FP8Precision, convert
from fp8lightning.layers.gradient_sums import GradientSums
from tests.kernel_harness import simulated_cublas, simulated_gpu
from tests.models import Task, causal_lm, error, gradients, loader, padded_batch, trainer

ALIGNED = {"intermediate_size": 96, "vocab_size": 112}


def summed(model, batches, sums, **options):
    model = copy.deepcopy(model)
    conversion = convert(model, **options)
    for batch in batches:
        loss = model(**batch).loss
        with conversion.summing_into(sums):
            loss.backward()
    return gradients(model)


@pytest.mark.parametrize("config", [ALIGNED, {}, ALIGNED | {"family": "Qwen3", "tie_word_embeddings": True}])
@pytest.mark.parametrize("frozen", ["nothing", "k_proj", "norm"])
@pytest.mark.parametrize("keep_ends", [True, False])
def test_the_sums_are_autograds(config, frozen, keep_ends):
    model, batches = causal_lm(**config), [padded_batch(2, 16) for _ in range(3)]
    for name, param in model.named_parameters():
        param.requires_grad_(frozen not in name)
    actual, expected = (
        summed(model, batches, sums, keep_ends=keep_ends, fp8_head_backward=True)
        for sums in (GradientSums(), None)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("strategy", ["auto", "fp32 sums"])
def test_a_fit_adds_inside_every_weight_gradients_matmul(strategy, monkeypatch):
    task, added = Task(causal_lm(**ALIGNED).bfloat16()), []
    run = trainer(
        FP8Precision(),
        strategy=FP8DDPStrategy() if strategy != "auto" else strategy,
        accumulate_grad_batches=3,
    )
    with simulated_gpu(compile=False, interpret=False), simulated_cublas():
        monkeypatch.setattr(
            nn.functional, "scaled_addmm_", lambda total, *_, **__: added.append(total) or total
        )
        run.fit(task, loader([padded_batch(2, 16)] * 3))
        monkeypatch.undo()
    assert len(added) == 2 * 2 * 4  # later micro-batches, blocks, matrices
    assert {total.dtype for total in added} == {torch.bfloat16 if strategy == "auto" else torch.float32}


@pytest.mark.parametrize("strategy", ["auto", "fp8_ddp"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_hooks_on_a_weight_see_each_of_its_gradients(strategy, dtype):
    task, seen = Task(causal_lm(**ALIGNED), torch.optim.SGD), []
    attention = task.model.model.layers[0].self_attn
    attention.k_proj.weight.register_hook(torch.zeros_like)
    attention.o_proj.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad is not None)
    )
    plugin = FP8Precision(weight_dtype=dtype)
    plugin.conversion.prepare(task)
    before = copy.deepcopy(attention)
    trainer(plugin, strategy=strategy, accumulate_grad_batches=3).fit(task, loader([padded_batch(2, 16)] * 3))
    assert seen == [True] * 3 and torch.equal(attention.k_proj.weight, before.k_proj.weight)
    assert not torch.equal(attention.v_proj.weight, before.v_proj.weight)


def test_hooks_on_a_weights_node_are_obeyed_and_so_is_freezing_after_the_forward_pass():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(16, 16)
    conversion, node = convert(model, keep_ends=False), get_gradient_edge(model[0].weight).node
    node.register_prehook(lambda grads: (torch.ones_like(grads[0]),))
    for _ in range(2):
        loss = model.requires_grad_()(x).sum()
        model[1].weight.requires_grad_(False)
        with conversion.summing_into(GradientSums()):
            loss.backward()
    assert model[0].weight.grad.eq(2).all() and model[1].weight.grad is None


def test_a_backward_pass_that_is_not_for_every_weight_adds_to_no_other():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(16, 16, requires_grad=True)
    conversion = convert(model, keep_ends=False)
    with conversion.summing_into(GradientSums()):
        model(x).sum().backward(inputs=[model[0].weight])
        assert model[1].weight.grad is None
        (expected,) = torch.autograd.grad(model(x).sum(), model[1].weight)
        assert model[1].weight.grad is None

        # An implicit layer solves for its gradient in a hook, by differentiating the same graph again.
        y, again = model(x).clone(), model(x)
        y.register_hook(lambda grad: torch.autograd.grad(again, x, grad) and None)
        y.sum().backward()
    assert error(model[1].weight.grad, expected) == 0
