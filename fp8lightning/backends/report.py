"""What a conversion did."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch.distributed as dist


@dataclass
class Report:
    backend: str
    summary: str  # the back end's settings, the device and the dtypes
    fp8_layers: list[str]
    high_precision_layers: dict[str, str]  # name -> why it is not in FP8
    modules: dict[str, str]  # name -> how it was fused or compiled, or why not

    def __str__(self) -> str:
        lines = [f"fp8lightning: {self.backend} back end, {self.summary}"]
        lines += _section(f"FP8 layers ({len(self.fp8_layers)})", self.fp8_layers)
        for reason, names in _by_value(self.high_precision_layers).items():
            lines += _section(f"not FP8, {reason}", names)
        for outcome, names in _by_value(self.modules).items():
            lines += _section(outcome, names)
        return "\n".join(lines)


def announce(message: object) -> None:
    """Print on the first rank only."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, flush=True)


def abridged(names: Iterable[str]) -> list[str]:
    """The names, with those that differ only in their numbers as one glob and a count."""
    by_glob = _by_value({name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names})
    return [
        f"{glob} x{len(same)}" if len(same) > 1 else same[0] or "the model" for glob, same in by_glob.items()
    ]


def _by_value(mapping: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in mapping.items():
        groups[value].append(key)
    return groups


def _section(title: str, names: Iterable[str]) -> list[str]:
    return [f"  {title}:", *(f"    {name}" for name in abridged(names))]
