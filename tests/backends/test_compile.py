"""The user's own torch.compile."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from fp8lightning import convert
from fp8lightning.backends.torchao import compile_blocks
from tests.models import casts_seen, causal_lm, error, gradients, mlp, padded_batch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def twins(model, **options):
    convert(model, **options)
    return model, copy.deepcopy(model)


@pytest.mark.parametrize(
    ("backend", "family"),
    [("native", "Qwen2"), ("native", "Qwen3"), ("native", "Gemma2"), ("torchao", "Qwen2")],
)
def test_a_whole_model_is_one_graph_with_the_eager_gradients(backend, family):
    model = causal_lm(family, num_hidden_layers=1, use_cache=False)
    eager, model = twins(model, backend=backend)
    batch = padded_batch()
    for each in (eager, torch.compile(model, fullgraph=True, backend="aot_eager")):
        each(**batch).loss.backward()
    assert error(gradients(model), gradients(eager)) < 1e-3


@pytest.mark.parametrize("recompute_mlp", [False, True])
def test_blocks_share_one_compilation_and_so_do_all_lengths(recompute_mlp):
    activation = "gelu_pytorch_tanh" if recompute_mlp else "silu"
    model = causal_lm(num_hidden_layers=3, use_cache=False, hidden_act=activation)
    eager, model = twins(model, recompute_mlp=recompute_mlp)
    counter = CompileCounterWithBackend("aot_eager")
    for block in model.model.layers:
        block.compile(fullgraph=True, backend=counter)
    for length in (13, 21, 27):
        batch = padded_batch(3, length)
        for each in (eager, model):
            each(**batch).loss.backward()
    assert counter.frame_count == 2  # one for the first length, and one for any
    assert error(gradients(model), gradients(eager)) < 1e-3


def test_inductor_with_checkpointing_and_autocast():
    eager, model = twins(mlp(24, 50, 8), keep_ends=False)
    x = torch.randn(7, 24)

    def loss(net):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(net, x, use_reentrant=False).float().square().sum()

    loss(eager).backward()
    torch.compile(loss, fullgraph=True)(model).backward()
    assert error(gradients(model), gradients(eager)) < 0.05


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_torchao_blocks_are_observed_at_the_cost_of_one_more_compilation(compiler):
    eager, model = twins(
        nn.Sequential(*(mlp(16, 32, 16) for _ in range(3))), backend="torchao", keep_ends=False
    )
    counter, x = CompileCounterWithBackend(compiler), torch.randn(16, 16, requires_grad=True)
    blocks = [torch.compile(block, fullgraph=True, backend=counter) for block in model]

    def step(layers):
        functools.reduce(lambda x, layer: layer(x), layers, x).square().sum().backward()

    for _ in range(2):
        step(blocks)
        actual = casts_seen(lambda: step(blocks))
    expected = casts_seen(lambda: step(eager))
    assert counter.frame_count == 2 and actual.keys() == expected.keys() and len(actual) == 6 * 3
    assert all(error(actual[key], expected[key]) < 0.05 for key in expected)


def test_torchao_compiles_each_block_and_each_layer_outside_one():
    model, _ = twins(causal_lm(), backend="torchao", keep_ends=False)
    assert list(compile_blocks(model)) == ["model.layers.0", "model.layers.1", "lm_head"]
    assert model.model.layers[0]._compiled_call_impl is not None
