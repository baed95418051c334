"""Real architectures through the Trainer, with padded batches."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import nn

from fp8lightning import FP8Precision
from fp8lightning.layers.linear import FP8Linear
from tests.models import FUSED_FAMILIES, VOCAB, Task, causal_lm, error, loader, padded_batch, trainer

ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 104}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 64)
        self.body = nn.Transformer(64, 4, 2, 2, 104, dropout=0.0, batch_first=True)
        self.head = nn.Linear(64, VOCAB)

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        logits = self.head(self.body(x, x, src_key_padding_mask=attention_mask == 0))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return hf.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def lora():
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    return peft.get_peft_model(causal_lm(), config)


MODELS = {
    **{family: lambda f=family: causal_lm(f) for family in [*FUSED_FAMILIES, "Gemma2", "Mixtral"]},
    "GPT2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=VOCAB, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2,
            resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0,
        )
    ),
    "BERT": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCAB, **ENCODER, **NO_DROPOUT)),
    "T5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=VOCAB, d_model=64, d_kv=16, d_ff=104, num_layers=2, num_heads=4, dropout_rate=0.0,
            decoder_start_token_id=0, feed_forward_proj="gated-gelu",
        )
    ),
    "ViT": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(image_size=12, patch_size=4, num_labels=5, **ENCODER)
    ),
    "nn.Transformer": TorchTransformer,
    "LoRA": lora,
}  # fmt: skip


def batch_for(name):
    if name == "ViT":
        return {"pixel_values": torch.randn(7, 3, 12, 12), "labels": torch.randint(5, (7,))}
    return padded_batch(7)


def update_by(model, batches, *plugins):
    before = [p.detach().clone() for p in model.parameters()]
    trainer(*plugins).fit(Task(model, torch.optim.SGD), loader(batches))
    return [p.detach() - start for p, start in zip(model.parameters(), before, strict=True)]


@pytest.mark.parametrize("backend", ["native", "torchao"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_like_fp32_and_can_still_be_used_copied_and_saved(name, backend, capsys):
    plain, batches = MODELS[name](), [batch_for(name) for _ in range(3)]
    model, plugin = copy.deepcopy(plain), FP8Precision(backend)
    assert 0.005 < error(update_by(model, batches, plugin), update_by(plain, batches)) < 0.2
    assert len(plugin.report.fp8_layers) == sum(isinstance(m, FP8Linear) for m in model.modules()) >= 8
    ends = [layer for layer, why in plugin.report.high_precision_layers.items() if "keep_ends" in why]
    assert len(ends) == 1, ends  # the head
    assert not any("lora_" in layer for layer in plugin.report.fp8_layers)
    assert "not called" not in capsys.readouterr().out
    fused = list(plugin.report.modules.values()).count("fused")
    assert fused == (4 if name in FUSED_FAMILIES and backend == "native" else 0)

    expected = model.eval()(**batches[0]).loss
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(**batches[0]).loss, expected)
    plain.load_state_dict(model.state_dict(), strict=True)
    if hasattr(model, "generate"):
        prompt = {key: batches[0][key][1:] for key in ("input_ids", "attention_mask")}
        generated = model.generate(**prompt, min_new_tokens=3, max_new_tokens=3)
        assert generated.shape == (6, 4 if name == "T5" else 16)


def test_soft_capped_logits_stay_capped():
    model = causal_lm("Gemma2", initializer_range=1.0)
    update_by(model, [padded_batch()], FP8Precision(keep_ends=False))
    assert 0.49 < model(**padded_batch()).logits.abs().max() <= 0.5
