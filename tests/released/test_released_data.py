"""A run that 0.2.0 started on chats whose `system` column it dropped, so that they now give other tokens.

`unbroken_losses.json` is from the same run, taken to five steps by that release.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from fp8lightning.app.errors import UserError
from tests.app.program import losses, run, snapshot

OPTIONS = [
    *(
        "data=chat",
        "data.path=chats.jsonl",
        "data.cache_dir=cache",
        "data.seq_len=48",
        "validation.tokens=32",
    ),
    *("precision=fp32", "optimizer=sgd", "schedule.decay=constant"),
    *("model.config.hidden_size=8", "model.config.intermediate_size=8"),
]


@pytest.fixture(autouse=True)
def _released_run(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "v1_chat", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_it_resumes_from_its_token_cache_on_the_batches_that_it_had():
    run("run", *OPTIONS, "trainer.max_steps=3")
    Path("chats.jsonl").unlink()
    run("run", *OPTIONS, "trainer.max_steps=5", "export=true")
    unbroken = json.loads(Path("unbroken_losses.json").read_text())
    assert losses("run") == pytest.approx(dict(unbroken["train_loss"]), rel=1e-5)
    assert losses("run", "val_loss")[5] == pytest.approx(dict(unbroken["val_loss"])[5], rel=1e-5)
    chat, tokenizer = [{"role": "user", "content": "Hi"}], AutoTokenizer.from_pretrained("run/model")
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "User:\nHi\n\n"


def test_without_that_cache_it_is_refused_and_told_how_to_go_on():
    shutil.rmtree("cache")
    before = snapshot("run")
    with pytest.raises(UserError, match=r"(?s)token cache is gone.*tokens-v1-.*train\.py export RUN"):
        run("run", *OPTIONS, "trainer.max_steps=5")
    assert before.items() <= snapshot("run").items()


def test_without_that_cache_it_resumes_if_the_tokens_are_the_same():
    shutil.rmtree("cache")
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace('"system": "Be brief.", ', ""))
    assert run("run", *OPTIONS, "trainer.max_steps=3")["steps"] == 3
