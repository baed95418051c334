"""Ways to run the training program and to read what it left."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from fp8lightning.app.configs import compose
from fp8lightning.app.data.cache import load_corpus
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.data.source import Source
from fp8lightning.app.job import train
from fp8lightning.app.model import load_config
from fp8lightning.app.preview import marked
from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.tokenizer import load_tokenizer
from fp8lightning.distributed.checkpoint import load_whole

ROOT = Path(__file__).parents[2]
TRAIN_PY = [sys.executable, str(ROOT / "train.py")]

SMALL_DATA = [
    "trainer.accelerator=cpu",
    "data.seq_len=32",
    "data.batch_size=4",
    "trainer.max_steps=4",
    "schedule.warmup_steps=2",
    "validation.tokens=256",
    "trainer.log_every_n_steps=1",
    "logger=none",
    "export=false",
]
SMALL = [
    "model.config.hidden_size=64",
    "model.config.intermediate_size=64",
    "model.config.num_hidden_layers=1",
    *SMALL_DATA,
]


def last_wins(overrides):
    return list({word.partition("=")[0].lstrip("+"): word for word in overrides}.values())


def run(output_dir, *overrides, base=SMALL, callbacks=()):
    """Train in this process, and return the summary."""
    train(compose(last_wins([*base, f"output_dir={output_dir}", *overrides])), callbacks)
    return summary(output_dir)


def command(*arguments, base=SMALL):
    flags = [word for word in arguments if word.startswith("-")]
    return [*TRAIN_PY, *flags, *last_wins([*base, *(word for word in arguments if word not in flags)])]


def execute(words, status=0, **options):
    """Run a command in its own process, and return what it printed."""
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == status, done.stdout
    return done.stdout


def summary(output_dir):
    return json.loads(Path(output_dir, "summary.json").read_text())


def losses(output_dir, name="train_loss"):
    return dict(json.loads(Path(output_dir, "losses.json").read_text())[name])


def weights(output_dir):
    return load_whole(RunFolder(output_dir).saved_checkpoints()[-1])["state_dict"]


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def sentences(count, seed=0):
    words = ["the", "cat", "sat", "on", "a", "café", "mat", "while", "rain", "fell", "slowly", "東京"]
    choose = random.Random(seed)
    return [f"{n} {' '.join(choose.choices(words, k=choose.randint(1, 8)))}" for n in range(count)]


def write_text(path="corpus.txt", count=300, seed=0):
    Path(path).write_text("\n".join(sentences(count, seed)) + "\n", encoding="utf-8")
    return f"data.path={path}"


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return f"data.path={path}"


def corpus(*overrides):
    settings = compose(overrides)
    return load_corpus(Source(settings.data), load_tokenizer(settings), None)


def prepared(*overrides):
    settings = compose(last_wins(overrides))
    tokenizer = load_tokenizer(settings)
    return prepare_data(settings, tokenizer, load_config(settings, tokenizer))


def shown(*overrides):
    """Each training sequence as text, with what carries loss in brackets."""
    training = prepared("validation.tokens=0", "data.seq_len=1024", *overrides).training
    tokenizer = load_tokenizer(compose(overrides))
    return [marked(training[index], tokenizer) for index in range(len(training))]


def write_pairs(count=23):
    """Examples whose numbers of targets differ widely."""
    records = [{"prompt": f"q{n}: ", "response": text} for n, text in enumerate(sentences(count))]
    return ["data=prompt_response", write_records("pairs.jsonl", records), "data.seq_len=64"]


def wandb_records(output_dir):
    """The ids, the configs and the rows of history in a run's offline W&B files, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    ids, config, history = [], {}, []
    for file in sorted(Path(output_dir).glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, _log_entries(file.read_bytes())):
            if record.HasField("run"):
                ids.append(record.run.run_id)
            config |= values(record.config.update)
            if record.HasField("history"):
                history.append(values(record.history.item))
    return ids, config, history


def _log_entries(content, block=32768, header=7):
    """W&B's file is a LevelDB log: after a header, entries in parts that never cross a block."""
    position, entry = header, b""
    while position + header <= len(content):
        if (left := -position % block) and left < header:
            position += left
            continue
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        entry += content[position + header : position + header + size]
        position += header + size
        if kind in (1, 4) and position <= len(content):  # whole, or the last part
            yield entry
            entry = b""


def downloaded(name):
    """Skip the test where the model can be neither downloaded nor found in the cache."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


class Crash(Exception):
    pass


class CrashAt(Callback):
    """Fails after a number of micro-batches of this process."""

    def __init__(self, batches):
        self.left = batches

    def on_train_batch_end(self, *_):
        self.left -= 1
        if not self.left:
            raise Crash
