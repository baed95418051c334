"""Packed examples give the loss and gradients of padded ones, and a model that would leak is not packed."""

import copy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from lightning.pytorch import Callback
from lightning.pytorch.utilities import move_data_to_device
from torch._subclasses import FakeTensorMode

from fp8lightning import convert
from fp8lightning.app import packed_attention
from fp8lightning.app.data.batches import Batches, Packing, packed_inputs
from fp8lightning.app.data.layouts import IGNORED
from fp8lightning.app.errors import UserError
from fp8lightning.app.module import mean_loss
from fp8lightning.app.packed_attention import use_packed_attention
from fp8lightning.app.packing import packing_obstacle
from fp8lightning.app.tokenizer import byte_tokenizer
from tests.app.program import (
    SMALL_DATA,
    assert_same_weights,
    losses,
    run,
    sentences,
    write_pairs,
    write_records,
)
from tests.layers.test_fused import roughened, unrounded  # noqa: F401
from tests.models import VOCAB, causal_lm, error, gradients

END = 2


@dataclass
class Rows:
    rows: list

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def count_tokens(self, index):
        return len(self.rows[index][0])

    def count_targets(self, index):
        return int((self.rows[index][1][1:] != IGNORED).sum())


def examples(*lengths):
    tokens = [np.random.default_rng(n).integers(3, VOCAB, n) for n in lengths]
    return Rows([(row, np.where(np.arange(len(row)) > len(row) // 3, row, IGNORED)) for row in tokens])


def batch_of(rows, packing=None):
    [batch] = Batches(rows, range(1), len(rows), 64, packing=packing)
    return batch


def model_of(family):
    if family == "GPT2":
        dropouts = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
        sizes = {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **dropouts, bos_token_id=1, eos_token_id=END))
    if family == "Gemma3":
        sizes = {
            k: v for k, v in causal_lm().config.to_dict().items() if k.endswith(("_size", "_heads", "_dim"))
        }
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        return hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**sizes, **layers, sliding_window=4))
    if family == "Gemma2":
        return causal_lm(family, "eager", attn_logit_softcapping=0.5, sliding_window=4)
    return causal_lm(family)


def loss_and_gradients(model, batch):
    loss = mean_loss(model, batch)
    loss.backward()
    return loss.item(), gradients(model)


def assert_packed_is_padded(model, rows, prepare=lambda model: None):
    packed = copy.deepcopy(model)
    use_packed_attention(packed)
    prepare(packed)
    loss, grads = loss_and_gradients(packed, batch_of(rows, Packing()))
    expected_loss, expected_grads = loss_and_gradients(model, batch_of(rows))
    assert loss == pytest.approx(expected_loss, rel=1e-5) and error(grads, expected_grads) < 1e-4


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3", "GPT2", "Mistral", "Gemma2"])
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.usefixtures("unrounded")
def test_packed_examples_give_the_loss_and_gradients_of_padded_ones(family, fuse):
    model = roughened(model_of(family))
    assert packing_obstacle(model.config, 64) is None
    # Together they are longer than the model's positions.
    assert_packed_is_padded(model, examples(40, 3, 29, 7), lambda packed: convert(packed, fuse=fuse))


@pytest.mark.parametrize("lengths", [(9, 9), (11,)])
def test_so_do_examples_of_one_length_and_recomputed_blocks(lengths):
    def recompute(model):
        model.activation_checkpointing_enable({"use_reentrant": False})

    assert_packed_is_padded(roughened(model_of("Gemma3")), examples(*lengths), recompute)


def test_variable_length_attention_is_told_the_borders_the_window_and_the_scale(monkeypatch):
    def documented(query, key, value, offsets, _, longest, __, *, scale, window_size, enable_gqa):
        outputs = []
        for start, stop in pairwise(offsets.tolist()):
            assert offsets.dtype == torch.int32 and stop - start <= longest and window_size[1] == 0
            back = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
            mask = (back >= 0) & ((back <= window_size[0]) | (window_size[0] < 0))
            heads = (x[start:stop].transpose(0, 1) for x in (query, key, value))
            outputs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa))
        windows.append(window_size)
        return torch.cat(outputs, 1).transpose(0, 1)

    windows = []
    monkeypatch.setattr(packed_attention, "varlen_attn", documented)
    monkeypatch.setattr(packed_attention, "_varlen_dtype", lambda query, value: query.dtype)
    assert_packed_is_padded(roughened(model_of("Gemma3")), examples(20, 3, 9))
    assert windows == [(3, 0), (-1, 0)]


def test_torch_accepts_that_call():
    with FakeTensorMode():
        query, key = (torch.empty(50, heads, 16, dtype=torch.bfloat16) for heads in (4, 2))
        offsets = torch.empty(4, dtype=torch.int32)
        assert packed_attention._varlen(query, key, key, offsets, 30, 0.25, 4).shape == query.shape


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "Gemma3", "GPT2"])
def test_on_a_gpu_packed_examples_match_padded_ones(family):
    model, rows = roughened(model_of(family)).cuda(), examples(40, 3, 29, 7)
    packed = copy.deepcopy(model)
    use_packed_attention(packed)
    results = []
    for each, batch in ((packed, batch_of(rows, Packing())), (model, batch_of(rows))):
        with torch.autocast("cuda", torch.bfloat16):
            loss = mean_loss(each, move_data_to_device(batch, torch.device("cuda")))
        loss.backward()
        results.append(gradients(each))
    assert error(*results) < 0.05


LEAKY = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 2},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "alibi": True},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
    "lfm2": {"hidden_size": 64, "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("kind", LEAKY)
def test_the_probe_finds_models_that_leak(kind):
    state = torch.get_rng_state()
    assert packing_obstacle(hf.AutoConfig.for_model(kind, **LEAKY[kind]), 64)
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_leaks_is_padded_and_says_so(capsys):
    config = hf.AutoConfig.for_model("mamba", vocab_size=257, **LEAKY["mamba"])
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("mamba.1")
    byte_tokenizer().save_pretrained("mamba.1")
    options = ["model=mamba.1", "precision=fp32", "trainer.max_steps=1"]
    run("run", *options, *write_pairs(), callbacks=[seen := Seen()], base=SMALL_DATA)
    assert "padded. This mamba model cannot pack them: changing one example" in capsys.readouterr().out
    assert "packed" not in seen.batches[0]
    with pytest.raises(UserError, match="cannot keep documents apart"):
        run("text", *options, "data.separate_documents=true", base=SMALL_DATA)


class Seen(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


def test_fine_tuning_computes_no_padding_and_learns_what_padding_would():
    options = [
        *write_pairs(),
        "precision=fp32",
        "optimizer=sgd",
        "data.batch_size=7",
        "data.micro_batch_size=3",
    ]
    run("packed", *options, callbacks=[seen := Seen()])
    run("padded", *options, "data.pack=false")
    assert all(batch["input_ids"].numel() == batch["tokens"] for batch in seen.batches)
    assert_same_weights("packed", "padded", 1e-5)
    assert losses("packed", "val_loss") == pytest.approx(losses("padded", "val_loss"), rel=1e-5)


def test_packed_micro_batches_share_a_steps_tokens_evenly():
    rows = examples(40, 38, 5, 6, 7, 8, 9, 10, 20, 13)
    batches = [b for rank in (0, 1) for b in Batches(rows, range(1), 10, 64, rank, 2, 2, packing=Packing())]
    assert sorted(n for b in batches for n in b["packed"]["packed_lengths"]) == sorted(
        map(rows.count_tokens, range(10))
    )
    assert max(batch["tokens"] for batch in batches) <= 44


def test_separated_documents_give_the_logits_that_they_give_alone():
    model, tokens = roughened(model_of("Llama")), np.random.default_rng(0).integers(3, VOCAB, (2, 12))
    tokens[0, [3, 11]] = tokens[1, [0, 6]] = END
    batch = batch_of(Rows([(row, row) for row in tokens]), Packing(END))
    lengths = batch["packed"]["packed_lengths"]
    assert batch["input_ids"].shape == (2, 12) and lengths == (4, 8, 1, 6, 5)
    alone = [model(document[None]).logits[0] for document in batch["input_ids"].flatten().split(lengths)]
    use_packed_attention(model)
    logits = model(batch["input_ids"], use_cache=False, **batch["packed"]).logits
    assert error(logits.flatten(0, 1), torch.cat(alone)) < 1e-5


def test_pretraining_separates_documents_on_request():
    path = write_records("a.jsonl", [{"text": text} for text in sentences(200)])
    run("run", path, "data.separate_documents=true", callbacks=[seen := Seen()])
    for batch in seen.batches:
        restarts = batch["packed"]["position_ids"][:, 1:] == 0
        assert batch["input_ids"].shape == (4, 32) and torch.equal(
            restarts, batch["input_ids"][:, :-1] == 256
        )
    with pytest.raises(UserError, match=r"data\.separate_documents: was True"):
        run("run", path)


@pytest.mark.parametrize("packing", [None, Packing()])
def test_the_balancing_loss_of_experts_leaves_padding_out(packing):
    model = roughened(causal_lm("Mixtral", output_router_logits=True, router_aux_loss_coef=1.0))
    rows, reference = examples(20, 3, 7), copy.deepcopy(model)
    tokens, labels = (
        torch.from_numpy(np.concatenate(column))[None] for column in zip(*rows.rows, strict=True)
    )
    positions = packed_inputs(np.array([20, 3, 7]), (1, 30))["position_ids"]
    reference(tokens, labels=labels, position_ids=positions, use_cache=False).loss.backward()
    if packing:
        use_packed_attention(model)
    mean_loss(model, batch_of(rows, packing)).backward()
    routers = [[layer.mlp.gate.weight.grad for layer in each.model.layers] for each in (model, reference)]
    assert error(*routers) < 1e-4
