import json
import random
import subprocess
import sys

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

from fp8lightning.app.configs import compose
from fp8lightning.app.errors import UserError
from fp8lightning.app.trainer import build_trainer
from scripts import finetune_bert, parity


def test_the_defaults_end_within_a_thousandth_of_high_precision(tmp_path):
    model = [
        "model.config.hidden_size=64",
        "model.config.intermediate_size=128",
        "model.config.num_hidden_layers=2",
    ]
    data = [f"data.path={json.__path__[0]}/*.py", f"data.cache_dir={tmp_path / 'cache'}", "data.seq_len=64"]
    steps = ["--base-steps=60", "--steps=20", "--variants=defaults,fast_accum_all", "trainer.accelerator=cpu"]
    command = [sys.executable, parity.__file__, tmp_path, *model, *data, *steps]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    record = json.loads((tmp_path / "parity.json").read_text())
    reference, defaults = record["runs"]["reference"], record["runs"]["defaults"]
    assert reference["loss"] < 0.99 * record["base_loss"], "the continuation must learn something"
    assert reference["loss"] == pytest.approx(reference["loss_as_run"], rel=1e-5)
    assert 0 < abs(defaults["loss"] / reference["loss"] - 1) < 1e-3
    assert defaults["train_loss"] == pytest.approx(reference["train_loss"], rel=5e-3), "the same batches"
    assert "| fast_accum_all | needs a GPU" in done.stdout and (tmp_path / "parity.png").exists()


@pytest.mark.parametrize("variant", [name for name in parity.VARIANTS if name != "transformer_engine"])
def test_every_variant_is_one_that_train_py_takes(variant):
    settings = compose([*parity.QUIET, *parity.VARIANTS[variant], "trainer.accelerator=cpu"])
    assert type(build_trainer(settings).precision_plugin).__name__ == "FP8Precision"


@pytest.mark.parametrize("loss", [2.01, float("nan")])
def test_missing_the_tolerance_fails(tmp_path, monkeypatch, loss):
    losses = {"reference": 2.0, "defaults": loss}
    runs = {name: {"loss": x, "loss_as_run": x, "train_loss": [x]} for name, x in losses.items()}
    record = {
        "runs": runs,
        "skipped": {},
        "base_loss": 3.0,
        "steps": 1,
        "tokens_per_step": 1,
        "device": "CPU",
    }
    monkeypatch.setattr(parity, "measure", lambda _: record)
    assert parity.main([str(tmp_path)]) == 1


def test_a_small_bert_learns_to_classify_in_both_precisions(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *"abcdefgh"]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    rng = random.Random(0)
    lines = [f"{x},{' '.join(rng.sample('abcdefgh', rng.randint(2, 6)))} {x}" for x in ["good", "bad"] * 150]
    (file := tmp_path / "reviews.csv").write_text("\n".join(lines))
    arguments = [str(file), f"--model={tmp_path}", "--steps=60", "--lr=3e-3", "--held-out=50", "--seeds=1"]
    assert finetune_bert.main(arguments) == [(1.0, 1.0)]

    file.write_text("good,a\nbad,b,c\n")
    with pytest.raises(UserError, match="line 2"):
        finetune_bert.main(arguments)
