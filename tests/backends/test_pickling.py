"""A converted module is stored as its plain class, its plain state and a dict of settings."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from fp8lightning import convert, revert
from fp8lightning.backends import pickling
from fp8lightning.layers.converted import is_active
from tests.models import causal_lm, gradients, mlp, padded_batch

OPTIONS = [
    {},
    {"fp8_head_backward": True},
    {"keep_ends": False, "grad_format": "e4m3", "recompute_mlp": True, "head_chunk": 7},
    {"exclude": lambda name, _: name.endswith(("lm_head", "up_proj"))},
    {"backend": "torchao", "scaling": "rowwise"},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_copy_computes_the_same_bits_and_a_pickle_holds_one_name_of_ours(options):
    model, batch, file = causal_lm("Qwen3"), padded_batch(), io.BytesIO()
    convert(model, **options)
    torch.save(model, file)
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    assert [name for name in names if "fp8lightning" in name] == ["fp8lightning.restore_module"]
    file.seek(0)
    models = model, copy.deepcopy(model), torch.load(file, weights_only=False)
    for each in models:
        each(**batch).loss.backward()
        torch.testing.assert_close(gradients(each), gradients(model), rtol=0, atol=0)
        assert [type(m) for m in each.modules()] == [type(m) for m in model.modules()]


def test_the_settings_are_resolved_and_versioned(monkeypatch):
    layer = nn.Linear(4, 4)
    convert(layer, keep_ends=False)
    _, (plain_class, settings), state = layer.__reduce_ex__(2)
    assert plain_class is nn.Linear and state.keys() == vars(nn.Linear(4, 4)).keys()
    assert settings["version"] == 1 and None not in settings["options"].values()
    stored = pickle.dumps(layer)
    monkeypatch.setattr(pickling, "VERSION", 0)
    with pytest.raises(ValueError, match="format version 1"):
        pickle.loads(stored)


def test_a_module_that_was_reverted_under_a_derived_class_pickles_as_a_plain_one():
    model = mlp()
    convert(model)
    model[2].__class__ = type("Derived", (type(model[2]),), {})  # as FSDP does
    model[2].fp8_note = "the user's own"
    revert(model)
    loaded = pickle.loads(pickle.dumps(model))
    assert type(loaded[2]) is nn.Linear and loaded[2].fp8_note and not any(map(is_active, loaded.modules()))
    x = torch.randn(3, 24)
    assert torch.equal(loaded(x), model(x))
