import copy
import shlex

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from fp8lightning import convert
from fp8lightning.app import check as command
from fp8lightning.app.configs import compose
from fp8lightning.app.errors import UserError
from fp8lightning.app.tokenizer import byte_tokenizer
from fp8lightning.plugins.check import check_layers


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=320, **sizes))


@torch.no_grad()
def with_outliers(model):
    """One channel of the value that o_proj reads grows a millionfold. The model computes what it did."""
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight[0] *= 1e6
    attention.o_proj.weight[:, 0] /= 1e6
    return model, [f"model.layers.1.self_attn.{name}" for name in ("o_proj", "v_proj")]


def text_batches():
    return [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (2, 4, 24))]


@pytest.mark.parametrize("backend", ["native", "torchao"])
def test_finds_planted_outliers_and_its_list_mends_them(backend):
    healthy, batches = llama(), text_batches()
    model, planted = with_outliers(copy.deepcopy(healthy))
    before, after = (check_layers(each, batches, backend=backend) for each in (healthy, model))
    assert before.exclude == [] and before.gradient_error < 0.15
    assert after.loss == pytest.approx(before.loss)
    assert sorted(after.exclude) == sorted(layer.name for layer in after.layers[:2]) == planted
    assert after.gradient_error > 0.3 and f"exclude={after.exclude!r}" in str(after)

    mended = check_layers(model, batches, backend=backend, exclude=after.exclude)
    assert mended.exclude == after.exclude and mended.gradient_error < 0.15


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({"a[0]": nn.Linear(32, 32), "b": nn.Linear(32, 32)})
        self.norm, self.unused = nn.BatchNorm1d(5), nn.Linear(32, 32)

    def training_step(self, batch):
        hidden = nn.functional.dropout(self.blocks["a[0]"](batch).relu_())
        loss = self.blocks["b"](self.norm(hidden.tanh())).square().mean()
        self.log("loss", loss)
        return {"loss": loss}


def test_one_huge_token_does_not_hide_the_loss_of_the_others():
    batch = torch.randn(8, 5, 32)
    batch[0, 0] *= 1e7
    result = check_layers(module := Net(), [batch], keep_ends=False)
    assert [layer.name for layer in result.layers] == ["blocks.a[0]", "blocks.b"]
    assert convert(module, keep_ends=False, exclude=result.exclude).report.fp8_layers == [
        "blocks.b",
        "unused",
    ]


@pytest.mark.filterwarnings("error")
def test_leaves_the_model_and_the_random_state_alone():
    module, batches = Net(), torch.randn(9, 8, 5, 32)
    weights, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    result = check_layers(module, stream := iter(batches), keep_ends=False, max_batches=2)
    assert result.gradient_error < 0.3, "both passes must draw the same dropout masks"
    assert all(0.01 < layer.output < 0.06 and 0.01 < layer.gradient < 0.2 for layer in result.layers)
    assert len(list(stream)) == 7 and torch.equal(torch.get_rng_state(), random_state)
    assert type(module.blocks["b"]) is nn.Linear and all(p.grad is None for p in module.parameters())
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_converted_model_with_conv1d_and_recomputation(reentrant):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, use_cache=False))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    convert(model)
    result = check_layers(model, text_batches(), exclude=lambda name, _: name.endswith("c_fc"))
    assert result.exclude == ["transformer.h.0.mlp.c_fc"] and len(result.layers) == 3
    assert all(0.01 < layer.output < 0.06 and 0.01 < layer.gradient < 0.2 for layer in result.layers)


def test_mistakes_name_the_fix():
    with pytest.raises(ValueError, match="at least one batch"):
        check_layers(llama(), [])
    with pytest.raises(ValueError, match="loss_fn"):
        check_layers(llama(), [{"input_ids": torch.ones(1, 4).long()}])
    with pytest.raises(ValueError, match="high precision too"):
        check_layers(Net(), [torch.full((8, 5, 32), torch.nan)])
    with pytest.raises(UserError, match="precision=fp8"):
        command.main(["precision=fp32"])


def test_the_command_prints_an_override_that_train_py_takes(tmp_path, capsys):
    model, planted = with_outliers(llama())
    model.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("".join(f"Line {number} of the text.\n" for number in range(400)))
    words = [
        f"model={tmp_path / 'model'}",
        f"data.path={tmp_path / 'text.txt'}",
        f"data.cache_dir={tmp_path}",
    ]
    words += ["data.seq_len=32", "trainer.accelerator=cpu", "--batches=1"]
    command.main(words)
    override = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert sorted(compose(override).precision["exclude"]) == [f"model.{name}" for name in planted]
    command.main([*words, *override])
    assert "nothing more to exclude" in capsys.readouterr().out
