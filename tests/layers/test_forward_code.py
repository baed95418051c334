"""Only code that the fused layers have been tested against is fused."""

import copy
import functools
import importlib
import inspect

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

from fp8lightning import convert
from fp8lightning.layers.attention import TESTED_ATTENTIONS
from fp8lightning.layers.block import TESTED_BLOCKS
from fp8lightning.layers.causal_lm import TESTED_CAUSAL_LMS
from fp8lightning.layers.forward_code import code_of, unwrapped
from fp8lightning.layers.norm import TESTED_NORMS
from tests.layers.test_fused import converted, fused_halves, roughened, step, unrounded  # noqa: F401
from tests.models import FUSED_FAMILIES, causal_lm, error, gradients, padded_batch

BOTH = {"self_attn", "mlp"}


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_the_installed_transformers_has_the_tested_code(family):
    """If this fails, make the fused layer follow the new forward, and only then add its digest."""
    model = causal_lm(family)
    block = model.model.layers[0]
    assert code_of(model).digest in TESTED_CAUSAL_LMS
    assert code_of(block).digest in TESTED_BLOCKS
    assert code_of(block.self_attn).digest in TESTED_ATTENTIONS
    assert code_of(block.input_layernorm).digest in TESTED_NORMS
    parameters = list(inspect.signature(unwrapped(type(block).forward)).parameters.values())[2:-1]
    assert TESTED_BLOCKS[code_of(block).digest] == {each.name: each.default for each in parameters}


@pytest.fixture
def edited_llama(tmp_path, monkeypatch):
    """Builds a Llama from a copy of its source, with one piece of text replaced."""

    def build(old, new):
        source = inspect.getsource(modeling_llama)
        assert old in source
        source = source.replace(old, new).replace("from ...", "from transformers.")
        source = source.replace("from .configuration", "from transformers.models.llama.configuration")
        (tmp_path / f"{tmp_path.name}.py").write_text(source.replace("@auto_docstring\n", "\n"))
        monkeypatch.syspath_prepend(tmp_path)
        return roughened(importlib.import_module(tmp_path.name).LlamaForCausalLM(causal_lm().config))

    return build


@pytest.mark.parametrize(
    ("old", "new", "halves"),
    [
        ("query_states", "queries", BOTH),
        ("rotate_half", "swap_halves", BOTH),
        ("LlamaAttention", "OtherAttention", BOTH),
        (
            "        cos, sin = position_embeddings\n",
            "        cos, sin = position_embeddings  # note\n",
            BOTH,
        ),
        # No small input reaches these limits.
        ("self.v_proj(hidden_states)", "self.v_proj(hidden_states).clamp(-1e4, 1e4)", {"mlp"}),
        ("scaling=self.scaling,", "scaling=self.scaling, sliding_window=4096,", {"mlp"}),
        ("self.up_proj(x))", "self.up_proj(x).clamp(max=1e4))", {"self_attn"}),
        ("torch.cat((-x2, x1), dim=-1)", "torch.cat((x2, -x1), dim=-1)", {"mlp"}),
        ("return self.weight * hidden_states", "return (1 + self.weight) * hidden_states", set()),
        ("= residual + hidden_states", "= residual + 0.5 * hidden_states", set()),
        ("        loss = None\n", "        logits, loss = (logits / 2).tanh(), None\n", BOTH),
    ],
)
def test_an_edit_keeps_only_the_halves_that_it_leaves_alone(old, new, halves, edited_llama, unrounded):  # noqa: F811
    plain, batch = edited_llama(old, new), padded_batch()
    model = copy.deepcopy(plain)
    outcomes = convert(model).report.modules
    assert fused_halves(model, batch) == halves
    assert {name.rpartition(".")[2] for name, outcome in outcomes.items() if outcome == "fused"} == halves
    assert all("has been tested" in outcome for outcome in outcomes.values() if "not fused" in outcome)
    torch.testing.assert_close(step(model, batch).loss, step(plain, batch).loss)
    assert error(gradients(model), gradients(plain)) < 1e-4


def test_patches_made_after_the_conversion_are_followed(monkeypatch):
    model, batch = converted(causal_lm()), padded_batch()
    assert fused_halves(model, batch) == BOTH
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg)
    assert fused_halves(model, batch) == {"mlp"}
    forward = modeling_llama.LlamaMLP.forward
    doubled = functools.wraps(forward)(lambda self, x: 2 * forward(self, x))
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", doubled)
    assert fused_halves(model, batch) == set()
    monkeypatch.undo()
    assert fused_halves(model, batch) == BOTH


def test_a_patched_loss_gets_the_full_logits(monkeypatch):
    model, batch = converted(causal_lm()), padded_batch()
    expected, loss = 2 * model(**batch).loss, loss_utils.fixed_cross_entropy
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda *args, **kwargs: 2 * loss(*args, **kwargs))
    torch.testing.assert_close(model(**batch).loss, expected)


@pytest.mark.parametrize("part", ["mlp.up_proj", "self_attn.o_proj", "input_layernorm"])
def test_a_class_that_is_derived_after_the_conversion_has_its_forward_called(part):
    model, calls = converted(causal_lm()), []
    module = model.model.layers[0].get_submodule(part)

    class Derived(type(module)):
        def forward(self, x):
            return super().forward(calls.append(x) or x)

    module.__class__ = Derived
    step(model, padded_batch())
    assert len(calls) == 1


def test_a_gate_of_another_width_is_not_fused():
    model = causal_lm()
    model.model.layers[0].mlp.gate_proj = nn.Linear(64, 1, bias=False)
    assert fused_halves(converted(model), padded_batch()) == {"self_attn"}


def test_a_forward_with_no_source_or_that_calls_itself_is_not_recognized():
    namespace = {}
    exec("def forward(self, x): return self.down_proj(self.act_fn(self.up_proj(x)))", namespace)
    assert code_of(type("Typed", (nn.Module,), namespace)()).body == ""
    assert code_of(type("Recursive", (nn.Module,), {"forward": _recursive})()).digest not in TESTED_NORMS


def _recursive(self, x):
    return _recursive(self, x - 1) + _recursive(self, x - 2) if x > 0 else x


@pytest.mark.parametrize(
    "family", ["Gemma", "Arcee", "SmolLM3", "Ministral", "Ernie4_5", "Helium", "Glm", "SeedOss"]
)
def test_other_families_that_restate_parts_of_llama_stay_right(family, unrounded):  # noqa: F811
    assert hasattr(hf, f"{family}Config")
    plain, batch = roughened(causal_lm(family)).eval(), padded_batch()
    model = converted(plain)
    torch.testing.assert_close(step(model, batch).loss, step(plain, batch).loss)
    assert error(gradients(model), gradients(plain)) < 1e-4
