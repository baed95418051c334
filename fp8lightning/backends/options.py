"""The options of a conversion, checked once, whichever interface they come through."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import nn

from fp8lightning.ops.dtypes import HIGH_PRECISION_DTYPES, dtype_named

Exclude = str | Sequence[str] | Callable[[str, nn.Module], bool] | None
FastAccum = Literal["forward", "all", "none"] | None
GradFormat = Literal["e5m2", "e4m3"] | None
DType = str | torch.dtype | None


@dataclass
class Options:
    """docs/plugin.md explains each. None stands for the back end's own choice."""

    backend: str = "native"
    scaling: Any = None
    exclude: Any = ()
    keep_ends: bool = True
    fast_accum: FastAccum = None
    grad_format: GradFormat = None
    weight_dtype: Any = None
    compute_dtype: Any = "auto"
    fp8_eval: bool = False
    cache_weights: bool = False
    fuse: bool = True
    recompute_mlp: bool = False
    head_chunk: int = 4096
    fp8_head_backward: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """From the `locals()` of a function that has an argument for each."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        check_choice("fast_accum", self.fast_accum, [None, "forward", "all", "none"])
        check_choice("grad_format", self.grad_format, [None, "e5m2", "e4m3"])
        for name in ("keep_ends", "fp8_eval", "cache_weights", "fuse", "recompute_mlp", "fp8_head_backward"):
            check_choice(name, getattr(self, name), [True, False])
        self.weight_dtype = _dtype("weight_dtype", self.weight_dtype, [None])
        self.compute_dtype = _dtype("compute_dtype", self.compute_dtype, ["auto", "off", None])
        if self.compute_dtype in ("off", torch.float32):
            self.compute_dtype = None
        if not isinstance(self.head_chunk, int) or self.head_chunk < 1:
            raise ValueError(f"head_chunk is a number of tokens, 1 or more, not {self.head_chunk!r}.")
        if not callable(self.exclude):
            patterns = self.exclude or ()
            several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
            self.exclude = tuple(patterns) if several else (patterns,)
            if not all(isinstance(pattern, str) for pattern in self.exclude):
                raise TypeError("exclude takes globs over module names, or a function of (name, module).")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, choices))}.")


def _dtype(name: str, value: Any, special: list[str | None]) -> Any:
    return value if value in special else dtype_named(name, value, HIGH_PRECISION_DTYPES, special)
