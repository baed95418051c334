"""Time other tiles for the entries of fp8lightning/ops/tiles.py, and print the best table. It needs a GPU.

    python scripts/sweep_tiles.py
    python scripts/sweep_tiles.py --entries activation_grad softmax_grad --models llama_8b

Each candidate runs the ops that use its entry, and must pass their first-use checks. Most of the time goes
into compiling, about a second for each kernel.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fp8lightning import FP8AdamW
from fp8lightning.app.configs import compose
from fp8lightning.app.tables import markdown_table
from fp8lightning.layers.mlp import ACTIVATIONS
from fp8lightning.ops.accumulate import add_into
from fp8lightning.ops.cast import cast, cast_again, cast_gradient
from fp8lightning.ops.dispatch import KernelMismatchError, KernelTarget, targeting
from fp8lightning.ops.fp8 import E4M3, E5M2
from fp8lightning.ops.jit import triton
from fp8lightning.ops.launch import CountingLauncher
from fp8lightning.ops.producers.cross_entropy import SOFTMAX_GRAD, cross_entropy
from fp8lightning.ops.producers.rms_norm import RMS_NORM, rms_norm_backward
from fp8lightning.ops.producers.rope import QKV_GRAD, rope
from fp8lightning.ops.producers.stack import STACK
from fp8lightning.ops.quantizer import Quantizer, ScaleGuesses
from fp8lightning.ops.tiles import TILES, Tile

Work = Callable[[], object]

_CASTS = [(32, 64, 4), (32, 128, 4), (64, 64, 4), (64, 64, 8), (64, 128, 4), (64, 128, 8), (128, 128, 8)]
_ONE_ROW = [(1, 1024, 4), (1, 2048, 4), (1, 2048, 8), (1, 4096, 4), (1, 4096, 8), (1, 8192, 8)]
CANDIDATES = {
    "elementwise": _CASTS,
    "activation_grad": _CASTS,
    "rope_grad": _CASTS,
    "softmax_grad": _CASTS,
    "norm": [(1, 2048, 4), (2, 2048, 4), (2, 2048, 8), (4, 2048, 4), (4, 2048, 8), (8, 2048, 8)],
    "norm_backward": [(1, 2048, 4), (1, 2048, 8), (2, 2048, 4), (2, 2048, 8), (4, 2048, 8)],
    "rope": [(8, 32, 1), (16, 32, 2), (32, 32, 2), (32, 32, 4), (64, 32, 4)],
    "cross_entropy": _ONE_ROW,
    "accumulate": _ONE_ROW,
    "adam": [(4, 128, 2), (8, 128, 2), (8, 128, 4), (16, 128, 4), (16, 128, 8)],
    "adam_unaligned": [(1, 128, 1), (2, 128, 1), (4, 128, 1), (4, 128, 2), (8, 128, 4)],
}
_NOISE = 0.01  # a candidate must be faster than the table's tile by more than this


class Sizes(NamedTuple):
    batch: int
    length: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int


class Result(NamedTuple):
    gb_per_s: list[float]  # for each model
    registers: int
    spills: int  # in 32-bit words, for a thread


def llama_sizes(model: str, batch: int) -> Sizes:
    config = compose([f"model={model}"]).model.config
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
    return Sizes(batch, 2048, *(config[key] for key in keys))


def works_for(entry: str, sizes: Sizes, guesses: ScaleGuesses, device: str) -> list[Work]:
    """Calls that use the entry's tile, as a training step makes them."""
    batch, length, width, inner, heads, kv_heads, vocab = sizes
    tokens, size, one = batch * length, width // heads, torch.ones((), device=device)
    swiglu = next(each for each in ACTIVATIONS if each.name == "silu").gated
    forward = functools.partial(Quantizer, entry, "input", E4M3, guesses)
    backward = functools.partial(Quantizer, entry, "gradient", E5M2, guesses)
    call = functools.partial

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    match entry:
        case "elementwise":
            normed = randn(tokens, width), randn(width), randn(tokens).float(), 1e-5
            return [
                call(cast, forward(), swiglu, (randn(tokens, 2 * inner),), True, False),
                call(cast, backward(), STACK, (randn(tokens, width),)),
                call(cast_again, forward(), RMS_NORM, normed, one, False, True),
            ]
        case "activation_grad":
            inputs = randn(tokens, 2 * inner), randn(tokens, inner)
            return [call(cast_gradient, backward(), swiglu.grad, inputs, True, True, False, one)]
        case "rope_grad":
            grads = [randn(batch, length, count, size) for count in (heads, kv_heads, kv_heads)]
            return [call(cast, backward(), QKV_GRAD, (*grads, *randn(2, 1, length, size)))]
        case "softmax_grad" | "cross_entropy":
            logits = randn(min(tokens, 4096), vocab)  # one chunk of the head
            targets = torch.randint(vocab, (len(logits),), device=device)
            if entry == "cross_entropy":
                return [call(cross_entropy, logits, targets)]
            inputs = logits, targets, logits.logsumexp(1).float()
            return [call(cast, forward(), SOFTMAX_GRAD, inputs, True, True, one / 256)]
        case "norm":
            return [
                call(cast, forward(), RMS_NORM, (randn(tokens, width), randn(width), None, 1e-5), True, False)
            ]
        case "norm_backward":
            grad, x, skip_grad = randn(3, tokens, width)
            return [call(rms_norm_backward, grad, x, randn(width), skip_grad, 1e-5)]
        case "rope":
            qk = randn(batch, length, heads + 2 * kv_heads, size)[:, :, : heads + kv_heads]
            angles = randn(1, length, size)
            return [call(rope, qk, angles.cos(), angles.sin(), qk, False)]
        case "accumulate":
            return [call(add_into, randn(vocab, width).float(), randn(vocab, width), one)]
        case "adam" | "adam_unaligned":
            # The head's weight, whose update takes long enough to hide the optimizer's Python.
            weight = torch.nn.Parameter(randn(vocab, width + (entry == "adam_unaligned")))
            weight.grad_dtype = torch.float32
            weight.grad = randn(*weight.shape).float()
            return [FP8AdamW([weight]).step]
    raise ValueError(f"No op is listed for the entry {entry!r}.")


@contextmanager
def _using(entry: str, tile: Tile) -> Iterator[None]:
    before, TILES[entry] = TILES[entry], tile
    try:
        yield
    finally:
        TILES[entry] = before


def moved_bytes(works: list[Work], target: KernelTarget) -> int:
    """As `train.py plan` counts them."""
    counts: list[int] = []
    counter = functools.partial(CountingLauncher, on_launch=lambda _, count: counts.append(count))
    with targeting(KernelTarget(target.device_type, counter, checks=False)):
        for work in works:
            work()
    return sum(counts)


def sweep(
    entry: str,
    tiles: list[Tile],
    models: list[Sizes],
    like: KernelTarget,
    seconds_of: Callable[[Work], float],
) -> dict[Tile, Result | str]:
    """Each tile's result, or why it has none."""
    guesses = ScaleGuesses()
    works = [works_for(entry, sizes, guesses, like.device_type) for sizes in models]
    gigabytes = [moved_bytes(each, like) / 1e9 for each in works]
    results: dict[Tile, Result | str] = {}
    for tile in tiles:
        target = dataclasses.replace(like, launchers={})  # a launcher keeps its first binaries
        try:
            with _using(entry, tile), targeting(target):
                for work in (work for each in works for work in each):
                    work()
                guesses.advance()  # so that no cast runs twice
                speeds = [gb / sum(map(seconds_of, each)) for gb, each in zip(gigabytes, works, strict=True)]
        except (KernelMismatchError, triton.TritonError) as error:
            results[tile] = type(error).__name__
            continue
        binaries = [binary for launcher in target.launchers.values() for binary in launcher.binaries]
        registers = max((binary.n_regs for binary in binaries), default=0)
        results[tile] = Result(speeds, registers, max((binary.n_spills for binary in binaries), default=0))
    return results


def best_tile(results: dict[Tile, Result | str], current: Tile) -> Tile:
    """By the geometric mean over the models."""
    speeds = {
        tile: math.prod(result.gb_per_s) ** (1 / len(result.gb_per_s)) * (1 + _NOISE * (tile == current))
        for tile, result in results.items()
        if isinstance(result, Result)
    }
    return max(speeds, key=speeds.__getitem__, default=current)


def table(entry: str, results: dict[Tile, Result | str], models: list[str]) -> str:
    def cells(result: Result | str) -> list[object]:
        if isinstance(result, str):
            return [result, *[""] * (len(models) + 1)]
        return [*map(round, result.gb_per_s), result.registers, result.spills]

    rows = [[f"{tuple(tile)}{' now' * (tile == TILES[entry])}", *cells(r)] for tile, r in results.items()]
    return markdown_table([entry, *(f"{model} GB/s" for model in models), "registers", "spills"], rows)


def _gpu_seconds(work: Work) -> float:
    """Triton's timer empties the L2 cache before each run."""
    return triton.testing.do_bench(work, warmup=5, rep=25, return_mode="median") / 1e3


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--entries", nargs="+", choices=TILES, default=list(TILES), metavar="ENTRY", help=", ".join(TILES)
    )
    llamas = ["llama_125m", "llama_1b", "llama_3b", "llama_8b"]
    parser.add_argument("--models", nargs="+", choices=llamas, default=["llama_1b", "llama_8b"])
    parser.add_argument("--micro-batch", type=int, default=8, help="sequences of 2048 tokens")
    options = parser.parse_args(arguments)
    if options.micro_batch < 1:
        parser.error("--micro-batch must be 1 or more.")
    if not torch.cuda.is_available():
        parser.error("timing tiles needs a CUDA GPU, and torch finds none.")

    models, best = [llama_sizes(model, options.micro_batch) for model in options.models], dict(TILES)
    for entry in options.entries:
        tiles = list(dict.fromkeys([TILES[entry], *(Tile(*each) for each in CANDIDATES[entry])]))
        results = sweep(entry, tiles, models, KernelTarget(), _gpu_seconds)
        best[entry] = best_tile(results, TILES[entry])
        print(table(entry, results, options.models), end="\n\n", flush=True)
    print(f"The best table on {torch.cuda.get_device_name()}, with Triton {triton.__version__}:")
    for entry, tile in best.items():
        print(
            f'    "{entry}": Tile{tuple(tile)},' + f"  # was {tuple(TILES[entry])}" * (tile != TILES[entry])
        )


if __name__ == "__main__":
    main()
