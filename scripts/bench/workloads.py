"""The models and random batches that all stacks share. Files go in the current folder."""

import argparse
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

from bench.options import LLAMAS
from fp8lightning.app.configs import compose
from fp8lightning.app.data.batches import Batches
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.model import build_model, load_config
from fp8lightning.app.tokenizer import load_tokenizer

# Low enough that no model's loss jumps without a warm-up. A step's time does not depend on it.
ADAMW = {"lr": 2e-5, "betas": (0.9, 0.95), "weight_decay": 0.1}


@dataclass
class Workload:
    model: nn.Module  # `model(**inputs).loss` is its loss
    batches: Iterable[dict[str, Any]]
    classes: int
    head: str  # the output layer's name


def inputs(batch: dict[str, Any]) -> dict[str, Tensor]:
    """Padding is on the right, so a mask would only slow attention down."""
    return {key: x for key, x in batch.items() if isinstance(x, Tensor) and key != "attention_mask"}


def llama_overrides(options: argparse.Namespace, steps: int) -> list[str]:
    """train.py's command line for the shape, with a corpus of random tokens and a tokenizer for it."""
    shape = [*LLAMAS[options.model], f"trainer.accelerator={'cpu' if options.toy else 'gpu'}"]
    sizes = {"num_hidden_layers": options.layers, "vocab_size": options.vocab}
    if options.toy:
        sizes |= {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
    shape += [f"model.config.{key}={size}" for key, size in sizes.items() if size]
    options.vocab = compose(shape).model.config["vocab_size"]
    batch_size = options.micro_batch * options.accumulate
    _write_corpus(options, steps * batch_size)
    return [
        *("precision=fp8", "strategy=fsdp", *shape),
        *(["model.recompute=true"] if options.recompute else []),  # otherwise the precision's own setting
        *("data=prompt_response" if options.padded else "data=text", "data.path=corpus.jsonl"),
        *("data.tokenizer=./tokenizer", "data.cache_dir=cache", f"data.seq_len={options.seq_len}"),
        *(f"data.batch_size={batch_size}", f"data.micro_batch_size={options.micro_batch}"),
        *(f"optimizer.lr={ADAMW['lr']}", "schedule.warmup_steps=0", "schedule.decay=constant"),
        *(f"trainer.max_steps={steps}", "validation.tokens=0", "trainer.enable_checkpointing=false"),
        *("export=false", "output_dir=run", *options.overrides),
    ]


def _write_corpus(options: argparse.Namespace, sequences: int) -> None:
    core = Tokenizer(models.WordLevel({"end": 0} | {str(n): n for n in range(1, options.vocab)}, "end"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="end").save_pretrained("tokenizer")
    random = np.random.default_rng(0)
    with Path("corpus.jsonl").open("w", encoding="utf-8") as file:
        for _ in range(sequences):
            length = (
                random.integers(options.seq_len // 8, options.seq_len) if options.padded else options.seq_len
            )
            words = [str(token) for token in random.integers(1, options.vocab, length - 1)]
            halves = {"prompt": " ".join(words[: length // 4]), "response": " ".join(words[length // 4 :])}
            print(json.dumps(halves if options.padded else {"text": " ".join(words)}), file=file)


def build(options: argparse.Namespace, steps: int, device: torch.device, dtype: torch.dtype) -> Workload:
    if options.model not in LLAMAS:
        torch.manual_seed(0)
        with device:
            return _other(options, steps, device)
    settings = compose(llama_overrides(options, steps))
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    config.use_cache = False
    data = settings.data
    batches = Batches(
        prepare_data(settings, tokenizer, config).training,
        range(steps),
        data.batch_size,
        data.seq_len,
        accumulate=options.accumulate,
        seed=settings.seed,
        device=device if device.type == "cuda" else torch.device("cpu"),
    )
    return Workload(build_model(settings, config, dtype, device), batches, config.vocab_size, "lm_head")


def _other(options: argparse.Namespace, steps: int, device: torch.device) -> Workload:
    def shape(width: int, layers: int, heads: int) -> dict[str, int]:
        width, heads = (64, 4) if options.toy else (width, heads)
        return {
            "hidden_size": width,
            "num_hidden_layers": options.layers or layers,
            "num_attention_heads": heads,
        }

    def wide(sizes: dict[str, int]) -> dict[str, int]:
        return sizes | {"intermediate_size": 4 * sizes["hidden_size"]}

    def random_batches(classes: int) -> Iterator[dict[str, Any]]:
        random, size = torch.Generator(device).manual_seed(0), options.micro_batch
        for _ in range(steps * options.accumulate):
            if options.model == "vit-h":
                pixels = torch.randn(size, 3, side, side, generator=random, device=device)
                labels = torch.randint(classes, (size,), generator=random, device=device)
                yield {"pixel_values": pixels, "labels": labels, "tokens": size * ((side // 14) ** 2 + 1)}
            else:
                ids, labels = torch.randint(
                    classes, (2, size, options.seq_len), generator=random, device=device
                )
                yield {"input_ids": ids, "labels": labels, "tokens": ids.numel()}

    side = 28 if options.toy else 224
    model: nn.Module
    if options.model == "gpt2-xl":
        classes, head = options.vocab or 50257, "lm_head"
        config = transformers.GPT2Config(**shape(1600, 48, 25), vocab_size=classes, use_cache=False)
        model = transformers.GPT2LMHeadModel(config)
    elif options.model == "bert-large":
        classes, head = options.vocab or 30522, "cls.predictions.decoder"
        model = transformers.BertForMaskedLM(
            transformers.BertConfig(**wide(shape(1024, 24, 16)), vocab_size=classes)
        )
    elif options.model == "vit-h":
        classes, head = 1000, "classifier"
        config = transformers.ViTConfig(
            **wide(shape(1280, 32, 16)), image_size=side, patch_size=14, num_labels=classes
        )
        model = transformers.ViTForImageClassification(config)
    else:
        classes, head = options.vocab or 32000, "head"
        model = Handwritten(classes, options.seq_len, *shape(2048, 16, 16).values())
    return Workload(model.train(), random_batches(classes), classes, head)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Handwritten(nn.Module):
    """A transformer of plain torch modules, of which no library knows."""

    def __init__(self, vocab: int, length: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocab, width), nn.Parameter(torch.zeros(length, width))
        self.layers = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)

    def forward(self, input_ids: Tensor, labels: Tensor) -> transformers.modeling_outputs.CausalLMOutput:
        x = self.embedding(input_ids) + self.positions
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x)).flatten(0, 1)
        return transformers.modeling_outputs.CausalLMOutput(
            loss=F.cross_entropy(logits.float(), labels.flatten())
        )


def blocks(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))
