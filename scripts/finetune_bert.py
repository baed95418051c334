"""Fine-tune a pretrained BERT to classify text, in high precision and in FP8, and compare accuracy.

    python scripts/finetune_bert.py reviews.csv --model google-bert/bert-base-uncased

The file is CSV with no header: a label, then the text. Both runs of a seed start from the same weights and
see the same batches. They differ in one thing: `plugins=[FP8Precision(fp8_eval=True)]`.
"""

import argparse
import csv
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

from fp8lightning import FP8Precision
from fp8lightning.app.errors import as_user_error, exit_on_user_error, require
from fp8lightning.app.tables import markdown_table

Example = tuple[int, str]


class Classifier(LightningModule):
    def __init__(self, name: str, classes: int, lr: float) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes).train()
        self.lr = lr

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def predict_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).logits.argmax(-1) == batch["labels"]

    def configure_optimizers(self) -> Any:
        optimizer, steps = torch.optim.AdamW(self.parameters(), self.lr), self.trainer.max_steps
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read_examples(file: Path) -> list[Example]:
    """Each text once, so that none is on both sides of the split, in a fixed random order."""
    labels = {}
    with as_user_error(f"Cannot read {file}"), file.open(encoding="utf-8-sig", newline="") as lines:
        for row in filter(None, reader := csv.reader(lines)):
            require(len(row) == 2, f"{file}, line {reader.line_num}: expected a label and a text.")
            labels[row[1].strip()] = row[0]
    classes = sorted(set(labels.values()))
    require(len(classes) > 1, f"{file} must hold two labels or more.")
    examples = [(classes.index(label), text) for text, label in labels.items()]
    return random.Random(0).sample(examples, len(examples))


def accuracy(examples: list[Example], options: argparse.Namespace, seed: int, fp8: bool) -> float:
    seed_everything(seed, verbose=False)
    with as_user_error(f"Cannot load {options.model}"):
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        module = Classifier(options.model, 1 + max(label for label, _ in examples), options.lr)

    def collate(rows: list[Example]) -> dict[str, Tensor]:
        labels, texts = zip(*rows, strict=True)
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=options.length, return_tensors="pt"
        )
        return {**inputs, "labels": torch.tensor(labels)}

    def loader(rows: Any, shuffle: bool) -> DataLoader:
        return DataLoader(rows, options.batch_size, shuffle, collate_fn=collate)

    on_gpu = torch.cuda.is_available()
    precision: Any = (
        {"plugins": [FP8Precision(fp8_eval=True)]} if fp8 else {"precision": "bf16-mixed" if on_gpu else 32}
    )
    trainer = Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=1,
        max_steps=options.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **precision,
    )
    trainer.fit(module, loader(examples[options.held_out :], shuffle=True))
    correct: Any = trainer.predict(module, loader(examples[: options.held_out], shuffle=False))
    return torch.cat(correct).float().mean().item()


def main(arguments: Sequence[str] | None = None) -> list[tuple[float, float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="a name or a folder")
    parser.add_argument("--lr", type=float, default=5e-5)
    counts = {"--steps": 300, "--batch-size": 16, "--length": 64, "--held-out": 1000, "--seeds": 3}
    for flag, default in counts.items():
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    for flag in counts:
        require(getattr(options, flag[2:].replace("-", "_")) > 0, f"{flag} must be 1 or more.")
    examples = read_examples(options.file)
    require(len(examples) > options.held_out, f"There are only {len(examples)} texts: lower --held-out.")

    pairs = [
        (accuracy(examples, options, seed, fp8=False), accuracy(examples, options, seed, fp8=True))
        for seed in range(options.seeds)
    ]
    named = [*enumerate(pairs), ("mean", map(statistics.mean, zip(*pairs, strict=True)))]
    rows = [[seed, *(f"{share:.1%}" for share in pair)] for seed, pair in named]
    print("", markdown_table(["Seed", "High precision", "FP8"], rows), sep="\n")
    return pairs


if __name__ == "__main__":
    with exit_on_user_error():
        main()
