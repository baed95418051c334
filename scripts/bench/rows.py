"""The comparisons and their targets, in order of importance. A case is benchmark.py's command line."""

from dataclasses import dataclass
from typing import Any

# What an external peers.py offers under the same names.
_YARDSTICK_STACKS = ("torchao-tensorwise", "flashoptim-lean", "expert", "bf16-eager")
_YARDSTICK_MODELS = ("llama-1b", "llama-3b", "llama-8b")
_LOSS_TOLERANCE = 0.02

Record = dict[str, Any]


@dataclass(frozen=True)
class Check:
    """Ours against a peer. Where a side has several cases, its fastest stands for it."""

    ours: list[str]
    peer: list[str]  # with none, the target is for our own figure
    target: float | None = None
    key: str = "tokens_per_s"  # more is better; of any other key, less

    def judge(self, cases: dict[str, Record]) -> "Result":
        ours, peer = (_best([cases[case] for case in side]) for side in (self.ours, self.peer))
        if error := ours.get("error") or peer.get("error"):
            return Result(
                self, ours, peer, None, f"{'ours' if 'error' in ours else 'the peer'} failed: {error}"
            )
        value = ours[self.key] / peer[self.key] if peer else ours[self.key]
        # The floor has no loss, and an external peer has its own learning rate.
        if (
            peer.get("loss")
            and not peer["external"]
            and abs(ours["loss"] - peer["loss"]) > _LOSS_TOLERANCE * peer["loss"]
        ):
            return Result(self, ours, peer, value, f"losses differ: {ours['loss']} and {peer['loss']}")
        if self.target is None:
            return Result(self, ours, peer, value, "no target" if peer else "met")
        is_met = value >= self.target if self.key == "tokens_per_s" else value <= self.target
        return Result(self, ours, peer, value, "met" if is_met else "missed")


@dataclass(frozen=True)
class Result:
    check: Check
    ours: Record
    peer: Record
    value: float | None
    verdict: str


@dataclass(frozen=True)
class Row:
    title: str
    checks: list[Check]

    def cases(self) -> list[str]:
        return [case for check in self.checks for case in (*check.ours, *check.peer)]

    def judge(self, cases: dict[str, Record]) -> list[Result]:
        return [check.judge(cases) for check in self.checks]


def suits_yardstick(case: str) -> bool:
    flags = dict(word.partition("=")[::2] for word in case.split())
    model = flags.get("--model", "llama-1b")
    return flags["--stack"] in _YARDSTICK_STACKS and model in _YARDSTICK_MODELS and "--padded" not in flags


def _best(records: list[Record]) -> Record:
    return max(records, key=lambda record: record.get("tokens_per_s", 0), default={})


def _cases(stack: str, *shapes: str) -> list[str]:
    return [f"{stack} {shape}".strip() for shape in shapes or [""]]


def _batches(model: str, sequences: int, *sizes: int) -> list[str]:
    return [f"--model={model} --micro-batch={size} --accumulate={sequences // size}" for size in sizes]


_DEFAULT = "--stack=fp8lightning"
_FAST = f"{_DEFAULT} precision=fp8_fast strategy.accumulate_dtype=bf16"
_LEAN = f"{_DEFAULT} precision=fp8_lean strategy.accumulate_dtype=bf16"
_TORCHAO = "--stack=torchao-tensorwise"
_SPLIT = "--split"
_SMALL_BATCH = "--micro-batch=4 --accumulate=8"  # eager stacks cannot hold 8 sequences' logits
_PADDED_BF16 = "precision=bf16 strategy=single data.pack=false"
_8B = _batches("llama-8b", 32, 1, 2, 4)
_ONE_SEQUENCE = "--micro-batch=1 --accumulate=4 --recompute"


def _unfused(title: str, shape: str) -> Row:
    def check(ours: str, peer: str, target: float) -> Check:
        return Check(_cases(f"--stack={ours}", shape), _cases(f"--stack={peer}", shape), target)

    checks = [
        ("plugin", "torchao-eager", 2),
        ("plugin", "bf16-eager", 1),
        ("plugin-compiled", "torchao-compiled", 1),
    ]
    return Row(f"The plugin on {title}", [check(*arguments) for arguments in checks])


def _untuned(title: str, *shapes: str) -> Row:
    return Row(title, [Check(_cases(_DEFAULT, *shapes), _cases(_TORCHAO, *shapes))])


ROWS = {
    "basic": Row(
        "Llama-1B, defaults: the least to expect",
        [
            Check(_cases(_DEFAULT, _SPLIT), _cases(_TORCHAO, _SPLIT), 1.15),
            Check(_cases(_DEFAULT, _SPLIT), _cases(_TORCHAO, _SPLIT), 1, "peak_gib"),
        ],
    ),
    "fastest": Row(
        "Llama-1B, FP8 head",
        [
            Check(_cases(_FAST, _SPLIT), _cases(_TORCHAO, _SPLIT), 1.5),
            Check(_cases(_FAST, _SPLIT), _cases("--stack=expert", _SPLIT), 1.35),
        ],
    ),
    "defaults": Row("Llama-1B, defaults", [Check(_cases(_DEFAULT, _SPLIT), _cases(_TORCHAO, _SPLIT), 1.35)]),
    "floor": Row(
        "Llama-1B, FP8 head, against the floor",
        [Check(_cases(_FAST, _SPLIT), _cases("--stack=floor", _SPLIT))],
    ),
    "plugin": Row(
        "The plugin alone on Llama-1B",
        [Check(_cases("--stack=plugin", _SMALL_BATCH), _cases("--stack=bf16-eager", _SMALL_BATCH), 2)],
    ),
    "8b": Row(
        "Llama-8B",
        [
            Check(
                _cases(f"{_FAST} precision.cache_weights=false", *_8B) + _cases(_LEAN, *_8B[1:]),
                _cases("--stack=expert", *_8B),
                1.3,
            )
        ],
    ),
    "leanest": Row(
        "Llama-1B, leanest",
        [
            Check(_cases(_LEAN), _cases("--stack=flashoptim-lean"), 0.5, "peak_gib"),
            Check(_cases(_LEAN), _cases("--stack=flashoptim-lean"), 1),
        ],
    ),
    "optimizer": Row(
        "The optimizer's step, Llama-1B", [Check(["--stack=fp8-adamw"], ["--stack=flash-adamw"], 2)]
    ),
    "gpt2-xl": _unfused("GPT-2 XL", "--model=gpt2-xl --seq-len=1024 --micro-batch=4"),
    "bert-large": _unfused("BERT-large", "--model=bert-large --seq-len=512 --micro-batch=32"),
    "vit-h": _unfused("ViT-H", "--model=vit-h --micro-batch=64"),
    "handwritten": _unfused("a hand-written transformer", "--model=handwritten --micro-batch=4"),
    "10b": Row(
        "10B parameters train",
        [Check(_cases(_LEAN, f"--model=llama-10b {_ONE_SEQUENCE}"), [], None, "peak_gib")],
    ),
    "16b": Row(
        "16B parameters train with offload",
        [
            Check(
                _cases(_LEAN, f"strategy.offload=true --model=llama-16b {_ONE_SEQUENCE}"),
                [],
                None,
                "peak_gib",
            )
        ],
    ),
    "125m": Row(
        "Llama-125M",
        [
            Check(
                *(
                    _cases(stack, *_batches("llama-125m", 32, 32))
                    for stack in (_DEFAULT, "--stack=bf16-compiled")
                ),
                1,
            )
        ],
    ),
    "launch": Row(
        "Llama-1B, launch to first step, cold caches", [Check(["--stack=launch"], [], 30, "launch_s")]
    ),
    "3b": _untuned("Llama-3B", *_batches("llama-3b", 32, 2, 4)),
    "short": _untuned("Sequences of 512", "--seq-len=512 --micro-batch=32"),
    "long": _untuned("Sequences of 8192", "--seq-len=8192 --micro-batch=2"),
    "single": _untuned("Micro-batch 1", "--micro-batch=1 --accumulate=32"),
    "padded": _untuned("Examples of changing length, which the peer pads", "--padded"),
    "packed": Row(
        "Packed examples against padded bf16-mixed, in real tokens",
        [Check(*(_cases(_DEFAULT, f"{words} --padded {_SMALL_BATCH}") for words in ("", _PADDED_BF16)))],
    ),
    "vocabulary": _untuned("A vocabulary of 50257", "--vocab=50257"),
}
