"""The FP8 output layer of a model that reads tokens."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8lightning import convert
from fp8lightning.ops.fp8 import E4M3, E5M2
from fp8lightning.ops.observers import observing
from tests.models import VOCAB, causal_lm, error, gradients, padded_batch


def token_model(head):
    """Its hidden states share a mean thirty times their spread, as a trained model's do."""
    model = nn.Sequential(nn.Embedding(VOCAB, 64), head)
    model[0].weight.data[:, :4] += 30
    nn.init.normal_(head.weight, std=0.1)
    return model


@pytest.mark.parametrize("make_head", [lambda: nn.Linear(64, VOCAB), lambda: Conv1D(VOCAB, 64)])
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_shared_mean_adds_no_error_to_the_logits(make_head, tokens):
    plain, ids = token_model(make_head()), torch.randint(VOCAB, (tokens,))
    model = copy.deepcopy(plain)
    convert(model, keep_ends=False)
    logits, expected = model(ids), plain(ids)
    # The products without the mean have a spread of 0.8, and an ordinary FP8 layer would be off by 0.2.
    assert (logits - expected).std() < 0.04 and (logits - expected).mean(0).abs().max() < 0.01
    for each in (logits, expected):
        F.cross_entropy(each, ids).backward()
    for param, other in zip(model.parameters(), plain.parameters(), strict=True):
        assert error(param.grad, other.grad) < 0.1


@pytest.mark.parametrize("fuse", [True, False])
def test_a_shared_mean_leaves_the_loss_and_the_heads_gradient_alone(fuse):
    plain, batch = causal_lm(num_hidden_layers=1), padded_batch(8, 30)
    plain.model.embed_tokens.weight.data[:, :2] = 1
    plain.model.norm.weight.data[:2] = 100
    plain.lm_head.weight.data[:, 1] = 0.1 - plain.lm_head.weight.data[:, 0]  # the two nearly cancel
    model = copy.deepcopy(plain)
    convert(model, keep_ends=False, exclude="model", fuse=fuse, head_chunk=100)
    losses = [each(**batch).loss for each in (model, plain)]
    [loss.backward() for loss in losses]
    assert abs(losses[0] - losses[1]) < 0.005
    assert error(model.lm_head.weight.grad, plain.lm_head.weight.grad) < 0.15


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_the_softmax_gradient_keeps_its_range_under_e4m3(family):
    model, dtypes = causal_lm(family, num_hidden_layers=1), {}
    convert(model, keep_ends=False, grad_format="e4m3")
    with observing(lambda quantizer, *_: dtypes.update({(quantizer.name, quantizer.role): quantizer.dtype})):
        model(**padded_batch()).loss.backward()
    assert dtypes["lm_head", "gradient"] == E5M2
    assert dtypes["model.layers.0.mlp.down_proj", "gradient"] == E4M3


def test_it_compiles_as_one_graph_under_autocast():
    eager, ids = token_model(nn.Linear(64, VOCAB)), torch.randint(VOCAB, (20,))
    convert(eager, keep_ends=False)
    model = copy.deepcopy(eager)
    for each in (eager, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            F.cross_entropy(each(ids), ids).backward()
    assert error(gradients(model), gradients(eager)) < 1e-3
