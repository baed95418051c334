"""Estimating whether a model's matmuls are large enough for FP8 to pay."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from fp8lightning.plugins.throughput import peak_flops

_H100_PEAK_FLOPS = 989e12
# The host's seconds for one layer's forward and backward pass, roughly. A GPU cannot finish it sooner.
_HOST_BF16, _HOST_FP8 = 60e-6, 150e-6


class Rates(NamedTuple):
    """What a GPU reaches in training, a second. The shares of its peaks are those measured on an H100."""

    bf16_flops: float
    fp8_flops: float
    memory_bytes: float

    @classmethod
    def of(cls, device: torch.device) -> "Rates":
        card, flops = torch.cuda.get_device_properties(device), peak_flops(device) or _H100_PEAK_FLOPS
        bandwidth = 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8  # kHz and bits, double rate
        return cls(0.8 * flops, 1.38 * flops, 0.72 * bandwidth)


def advice(sizes: Collection[tuple[int, int, int, bool]], rates: Rates) -> str | None:
    """What to change, if FP8 would be no faster. A size is tokens, in, out and whether fused."""
    bf16 = fp8 = 0.0
    for tokens, inputs, outputs, is_fused in sizes:
        flops = 6 * tokens * inputs * outputs
        # A cast reads 2 bytes and writes 2. In a fused block, that of the activations replaces another pass.
        cast_bytes = 6 * inputs * outputs + (0 if is_fused else 4 * tokens * (inputs + outputs))
        bf16 += max(flops / rates.bf16_flops, _HOST_BF16)
        fp8 += max(
            flops / rates.fp8_flops + cast_bytes / rates.memory_bytes, _HOST_BF16 if is_fused else _HOST_FP8
        )
    if not sizes or fp8 < bf16:
        return None
    tokens, inputs, outputs, _ = max(sizes, key=lambda size: size[0] * size[1] * size[2])
    return (
        "these matmuls are probably too small for FP8 to pay on this GPU (the largest is "
        f"{tokens} x {inputs} x {outputs}). Raise the micro-batch or the model's width, or pass exclude='*' "
        "to keep only the FP8 optimizer state."
    )
