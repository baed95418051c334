"""What a back end provides."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8lightning.backends.options import Options
from fp8lightning.backends.pickling import origin_of
from fp8lightning.backends.selection import Selection
from fp8lightning.layers.converted import Converted, mix_in
from fp8lightning.layers.linear import Engine, FP8Linear
from fp8lightning.ops.quantizer import ScaleGuesses


class Backend:
    """A way to run FP8 matmuls. Its constructor refuses options that it lacks."""

    summary: str  # its scaling scheme and settings, for the report

    def __init__(self, options: Options) -> None:
        self.options = options
        self.guesses = ScaleGuesses()

    @cached_property
    def resolved_options(self) -> dict[str, Any]:
        """Options that give a copy the same layers, whatever defaults a later release has."""
        names = "backend", "scaling", "fast_accum", "grad_format", "fp8_eval"
        return {name: getattr(self.options, name) for name in names}

    def check_device(self, device: torch.device) -> None:
        # torch calls a ROCm card "cuda" too, and gives it a capability of 9 or more.
        is_nvidia = device.type == "cuda" and torch.version.hip is None
        if is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9):
            return
        if device.type not in ("cpu", "meta"):
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            raise RuntimeError(
                f"{name} has no FP8 matmuls that fp8lightning can use. Use an NVIDIA Ada, Hopper or later "
                "GPU; or the CPU, which emulates them; or Lightning's precision='bf16-mixed' in place of "
                "this plugin."
            )

    def engine(self, name: str, layer: nn.Module) -> Engine:
        """What will multiply for one linear layer."""
        raise NotImplementedError

    def head_engine(self, name: str, layer: nn.Module) -> Engine:
        """The same for an LM head."""
        return self.engine(name, layer)

    def convert(self, module: nn.Module, kind: str, name: str) -> None:
        """Convert one module in place. Every back end has the kinds "linear" and "lm_head"."""
        engine = {"linear": self.engine, "lm_head": self.head_engine}[kind](name, module)
        self.mix_in(module, kind, name, FP8Linear, fp8_engine=engine)

    def mix_in(
        self, module: nn.Module, kind: str, name: str, mixin: type[Converted], **attributes: Any
    ) -> None:
        mix_in(module, mixin, origin_of(kind, name, self.resolved_options, self), **attributes)

    def finish(self, model: nn.Module, device: torch.device, selection: Selection) -> dict[str, str]:
        """Speed up the model round its converted layers. Returns what became of each module concerned."""
        return {}

    def forward_context(self) -> AbstractContextManager[object]:
        return nullcontext()

    def backward_context(self) -> AbstractContextManager[object]:
        return nullcontext()

    def refuse_native_options(self) -> None:
        if self.options.fp8_head_backward:
            raise ValueError("fp8_head_backward needs backend='native'. With another, use keep_ends=False.")
        if self.options.recompute_mlp:
            raise ValueError(
                "recompute_mlp needs backend='native'. With another, use activation checkpointing."
            )


def multiply_padded(
    multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, multiple: int
) -> Tensor:
    """`multiply(x, weight)` for a library that needs every size to be a multiple. Weight is [out, in]."""
    (tokens, inner), width = x.shape, weight.shape[0]
    if tokens % multiple or inner % multiple:
        x = F.pad(x, (0, -inner % multiple, 0, -tokens % multiple))
    if width % multiple or inner % multiple:
        weight = F.pad(weight, (0, -inner % multiple, 0, -width % multiple))
    return multiply(x, weight)[:tokens, :width].contiguous()
