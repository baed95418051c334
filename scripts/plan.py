"""Estimate what fits on your GPUs, and what one optimizer step sends, for each ZeRO stage.

    python scripts/plan.py llama-8b --gpus 8 64 --link-gbps 400
    python scripts/plan.py path/to/hugging-face-model --gpus 4 --memory-gib 24 --tokens 2048

It builds the model on the meta device, so it needs neither a GPU nor the weights.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import nn

from fp8lightning import convert
from fp8lightning.app.configs import compose
from fp8lightning.app.tables import markdown_table
from fp8lightning.backends.options import Options
from fp8lightning.distributed.plan import Planner, Run
from fp8lightning.ops.dtypes import WIDE, WIRE

# train.py's overrides for each.
LLAMAS = {
    "llama-1b": ["model=llama_1b"],
    "llama-8b": ["model=llama_8b"],
    "llama-70b": [
        *("model=llama_8b", "model.config.hidden_size=8192", "model.config.intermediate_size=28672"),
        *("model.config.num_hidden_layers=80", "model.config.num_attention_heads=64"),
    ],
}
GIB = 2**30
COLUMNS = ("GPUs", "Stage", "Kept GiB", "Peak GiB", "Fits", "Host GiB", "Sent GB", "Link s")


def build_model(name: str, args: argparse.Namespace) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    if name in LLAMAS:
        config = AutoConfig.for_model(**compose(LLAMAS[name]).model.config)
    else:
        config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with redirect_stdout(sys.stderr):  # its report is no part of the table
        convert(model, weight_dtype=WIRE[args.weights])
    return model


def block_bytes_per_token(config: Any, weight_bytes: int) -> int:
    """What a fused Llama block saves for backward. Unfused blocks save more."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    kv_width = hidden * (getattr(config, "num_key_value_heads", None) or heads) // heads
    feed_forward = getattr(config, "intermediate_size", None) or 4 * hidden
    # Two residuals, the queries, attention's output in bf16 and in FP8; keys and values; gate and up.
    return (2 * weight_bytes + 5) * hidden + 4 * kv_width + 4 * feed_forward


def activation_bytes(config: Any, args: argparse.Namespace) -> int:
    weight_bytes, layers = WIRE[args.weights].itemsize, config.num_hidden_layers
    block = block_bytes_per_token(config, weight_bytes)
    blocks = layers * weight_bytes * config.hidden_size + block if args.recompute else layers * block
    # One chunk's logits and their gradient, and the head's own gradient.
    head = config.vocab_size * (4 * min(args.tokens, Options.head_chunk) + 2 * config.hidden_size)
    return args.tokens * blocks + head


def rows(model: nn.Module, args: argparse.Namespace) -> Iterator[Sequence[object]]:
    planner, activations = Planner(model), activation_bytes(model.config, args)
    for gpus in args.gpus:
        for stage in args.stages:
            run = Run(
                ranks=gpus,
                stage=stage,
                replicas=max(1, gpus // (args.shards or gpus)),
                micro_batches=args.micro_batches,
                accumulate_dtype=WIRE[args.accumulate],
                reduce_dtype=WIRE[args.reduce],
                offload=args.offload and stage > 0,
                cache_weights=not args.no_cache,
            )
            plan = planner.plan(run)
            peak, sent = plan.kept + plan.working + activations, plan.gather_sent + plan.reduce_sent
            fits = "yes" if peak <= args.memory_gib * GIB else "no"
            sizes = [f"{size:.1f}" for size in (plan.kept / GIB, peak / GIB, plan.host / GIB, sent / 1e9)]
            yield gpus, stage or "DDP", *sizes[:2], fits, *sizes[2:], f"{8 * sent / 1e9 / args.link_gbps:.2f}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help=f"{', '.join(LLAMAS)}, or a Hugging Face causal model's name or folder")
    add("--gpus", type=positive, nargs="+", default=[8])
    add("--memory-gib", type=positive, default=78, help="usable on each GPU (default: %(default)s)")
    add(
        "--link-gbps",
        type=positive,
        default=400,
        help="gigabits a second out of each GPU (default: %(default)s)",
    )
    add("--stages", type=int, nargs="+", choices=range(4), default=range(4), help="0 is DDP")
    add("--shards", type=positive, help="GPUs that shard together; the rest replicate (default: all)")
    add("--tokens", type=positive, default=4096, help="in one micro-batch (default: %(default)s)")
    add("--micro-batches", type=positive, default=1, help="in one optimizer step")
    add("--weights", choices=WIDE, default="bf16")
    add("--accumulate", choices=WIDE, default="fp32")
    add("--reduce", choices=WIRE, default="fp32")
    add("--offload", action="store_true")
    add("--recompute", action="store_true", help="activation checkpointing of each block")
    add("--no-cache", action="store_true", help="FP8Precision(cache_weights=False)")
    args = parser.parse_args(arguments)
    if uneven := [gpus for gpus in args.gpus if gpus > (args.shards or gpus) and gpus % args.shards]:
        parser.error(f"--shards {args.shards} does not divide --gpus {uneven[0]}.")
    try:
        model = build_model(args.model, args)
    except (OSError, ValueError) as error:
        parser.error(f"{args.model} is none of {', '.join(LLAMAS)}, and no causal model that loads: {error}")

    billions = sum(param.numel() for param in model.parameters()) / 1e9
    print(f"{args.model}: {billions:.2f}B parameters. Estimates for each GPU.\n")
    print(markdown_table(COLUMNS, list(rows(model, args))))


if __name__ == "__main__":
    main()
