"""What can be measured, and the command line that chooses it."""

import argparse
import math
from dataclasses import dataclass

from fp8lightning.app.errors import require

# train.py's overrides for each Llama.
LLAMAS = {
    "llama-125m": ["model=llama_125m"],
    "llama-1b": ["model=llama_1b"],
    "llama-3b": ["model=llama_3b"],
    "llama-8b": ["model=llama_8b"],
    "llama-10b": ["model=llama_8b", "model.config.num_hidden_layers=42"],
    "llama-16b": ["model=llama_8b", "model.config.num_hidden_layers=69"],
}
# Models that have no fused layers.
OTHERS = ("gpt2-xl", "bert-large", "vit-h", "handwritten")


@dataclass(frozen=True)
class Peer:
    """A way to train without fp8lightning, in a bare loop."""

    weights: str  # "autocast" and "fsdp" keep fp32 weights, and "bf16" keeps none
    compiled: bool
    scaling: str | None = None  # torchao's
    optimizer: str = "torch"
    loss: str = "wide head"  # or "fp8 head", or "liger"


PEERS = {
    "bf16-eager": Peer("autocast", False),
    "torchao-eager": Peer("autocast", False, "tensorwise"),
    "torchao-compiled": Peer("autocast", True, "tensorwise"),
    "bf16-compiled": Peer("fsdp", True),
    "torchao-tensorwise": Peer("fsdp", True, "tensorwise"),
    "torchao-rowwise": Peer("fsdp", True, "rowwise"),
    "torchao-lean": Peer("bf16", True, "tensorwise", "torchao", "liger"),
    "flashoptim-lean": Peer("bf16", True, "tensorwise", "flashoptim", "liger"),
    "expert": Peer("bf16", True, "tensorwise", "flashoptim", "fp8 head"),
}
OPTIMIZERS = {"fp8-adamw": "fp8", "flash-adamw": "flashoptim", "torch-adamw": "torch"}
STACKS = ("fp8lightning", "launch", "floor", "plugin", "plugin-compiled", *PEERS, *OPTIMIZERS)


def parse(description: str, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="train.py's, as key=value")
    parser.add_argument("--stack", choices=STACKS, default="fp8lightning")
    parser.add_argument("--model", choices=[*LLAMAS, *OTHERS], default="llama-1b")
    parser.add_argument("--layers", type=int, help="in place of the model's depth")
    parser.add_argument("--vocab", type=int, help="in place of the model's")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4, help="timed, after the untimed ones")
    parser.add_argument(
        "--padded", action="store_true", help="examples of random lengths, which train.py packs"
    )
    parser.add_argument("--recompute", action="store_true", help="every block, in backward")
    parser.add_argument(
        "--split", action="store_true", help="profile one more step, and add its time by kind"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU")
    options = parser.parse_intermixed_args(arguments)
    require(
        min(options.steps, options.micro_batch, options.accumulate) > 0,
        "Steps and batch sizes must be 1 or more.",
    )
    require(
        options.model in LLAMAS or options.stack.startswith("plugin") or _is_autocast_peer(options.stack),
        f"--model {options.model} runs only under plugin, plugin-compiled, bf16-eager, "
        "torchao-eager and torchao-compiled.",
    )
    if options.toy:
        options.layers, options.vocab, options.seq_len = 1, 256, 64
        options.micro_batch, options.accumulate = 2, 2
    return options


def _is_autocast_peer(stack: str) -> bool:
    return stack in PEERS and PEERS[stack].weights == "autocast"


def sanity_problem(loss: float, classes: int) -> str | None:
    """Random targets keep a sound model a little off chance. Weights that are all zero give chance exactly,
    and like NaN weights they make a GPU faster."""
    chance = math.log(classes)
    if not chance / 2 < loss < chance * 2 or abs(loss - chance) < 1e-4:
        return f"The loss is {loss:.4f}, where chance gives {chance:.4f}, so the timing does not count."
    return None
