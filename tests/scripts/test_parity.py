import json
import os
import random
import subprocess
import sys

import pytest
from transformers import BertConfig, BertModel, BertTokenizer

from fp8lightning.app.configs import compose
from fp8lightning.app.errors import UserError
from fp8lightning.app.trainer import build_trainer
from scripts import finetune_bert, parity


@pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="takes minutes; set SLOW_TESTS=1")
def test_the_defaults_pass_and_finished_runs_are_reused(tmp_path):
    model = [
        "model.config.hidden_size=64",
        "model.config.intermediate_size=128",
        "model.config.num_hidden_layers=2",
    ]
    data = [f"data.path={json.__path__[0]}/*.py", f"data.cache_dir={tmp_path / 'cache'}", "data.seq_len=64"]
    steps = ["--base-steps=60", "--steps=20", "--orders=2", "trainer.accelerator=cpu"]

    def run(*words, status=0):
        command = [sys.executable, parity.__file__, tmp_path, *model, *data, *steps, *words]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    run("--variants=reference", "--orders=1")
    finished = [*tmp_path.glob("*/**/summary.json"), *tmp_path.glob("held_out/*")]
    times = [file.stat().st_mtime_ns for file in finished]
    done = run("--variants=defaults,fast_accum_all")
    assert len(finished) == 4 and [file.stat().st_mtime_ns for file in finished] == times
    assert "holds a run of 60 steps, not 70" in run("--base-steps=70", status=2).stderr

    record = json.loads((tmp_path / "parity.json").read_text())
    first, second = record["runs"]["reference"]
    assert first["train_loss"] != pytest.approx(second["train_loss"], rel=5e-3), "other batches"
    for reference, defaults in zip((first, second), record["runs"]["defaults"], strict=True):
        assert reference["loss"] < 0.99 * record["base_loss"], "the continuation must learn something"
        assert reference["loss"] == pytest.approx(reference["loss_as_run"], rel=1e-5)
        assert 0 < abs(defaults["loss"] / reference["loss"] - 1) < 3e-3
        assert defaults["train_loss"] == pytest.approx(reference["train_loss"], rel=5e-3), "the same batches"
    assert "| fast_accum_all | needs a GPU" in done.stdout and (tmp_path / "parity.png").exists()

    failed = run("--variants=defaults", "--orders=1", "--tolerance=-0.01", status=1)
    assert "above high precision: defaults" in failed.stderr


@pytest.mark.parametrize("variant", [name for name in parity.VARIANTS if name != "transformer_engine"])
def test_every_variant_is_one_that_train_py_takes(variant):
    settings = compose([*parity.QUIET, *parity.VARIANTS[variant], "trainer.accelerator=cpu"])
    assert type(build_trainer(settings).precision_plugin).__name__ == "FP8Precision"


@pytest.mark.parametrize(
    ("losses", "passes"),
    [
        ([2.004, 2.998, 4.0], True),  # one order alone is over the tolerance
        ([1.9, 2.9, 3.9], True),
        ([2.004, 3.003, 4.002], False),
        ([2.0, 3.0, float("nan")], False),
    ],
)
def test_the_mean_gap_over_the_orders_decides(losses, passes):
    runs = {"reference": [2.0, 3.0, 4.0], "defaults": losses}
    record = {"runs": {name: [{"loss": loss} for loss in values] for name, values in runs.items()}}
    assert parity.passes(record, "defaults", 1e-3) == passes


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
