"""What the first training steps show of a converted model: its first and last layers, and its sizes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from fp8lightning.backends.dataflow import Dataflow, is_followed, is_in_backward
from fp8lightning.backends.selection import Selection
from fp8lightning.layers.block import FusedBlock
from fp8lightning.layers.converted import Converted, is_active
from fp8lightning.layers.linear import FP8Linear, stores_transposed
from fp8lightning.ops.flushed_rows import flushes_rows, row_peaks
from fp8lightning.ops.fp8 import E4M3
from fp8lightning.ops.tiles import TILES


class FirstPass:
    """A layer that turns out to take raw data, or a few huge rows, leaves FP8 before it multiplies.

    Layers inside fused or compiled code are not watched, as a hook would change how they run.
    """

    def __init__(self, keep_ends: bool) -> None:
        self.keep_ends = keep_ends
        self.has_begun = False
        self.called: set[nn.Module] = set()
        self.first: set[nn.Module] = set()
        self.last: set[nn.Module] = set()
        self.outliers: set[nn.Module] = set()
        self.sizes: dict[nn.Module, tuple[int, int, int, bool]] = {}  # tokens, in, out, and whether fused

    @contextmanager
    def watching(self, selections: dict[nn.Module, Selection], sees_loss: bool) -> Iterator[None]:
        """For one forward pass through the models."""
        flow = Dataflow()
        called_now: set[nn.Module] = set()
        self.has_begun, follows = True, False
        with ExitStack() as stack:
            for model, selection in selections.items():
                blocks, layers = _watchable(model, selection)
                for block in blocks:
                    _hook(stack, block, partial(self._enter_block, flow), lambda _, y: flow.leave_block(y))
                for layer in layers:
                    _hook(stack, layer, partial(self._enter_layer, flow, called_now), flow.leave_layer)
                follows |= bool(layers)
            if follows:
                stack.enter_context(flow)
            yield
        # A kernel that PyTorch does not know loses the trail. The layer before it is not the last for that.
        guessed = {layer for selection in selections.values() for layer in selection.last}
        unread = flow.unread_layers().items()
        self.last |= {layer for layer, reduced in unread if reduced or layer in guessed or not sees_loss}

    def _enter_layer(self, flow: Dataflow, called_now: set[nn.Module], layer: Any, x: Tensor) -> None:
        self.called.add(layer)
        if flow.enter_layer(x):
            self.first.add(layer)
        # Only before its first call: activation checkpointing must find each call's precision again.
        if layer not in called_now and is_active(layer, FP8Linear) and x.numel() > 0:
            self._note_size(layer, x, is_fused=False)
            if self.keep_ends and layer in self.first:
                layer.fp8_origin = None
            elif _is_flushed(x, "input") or _is_flushed(layer.weight, "weight") or _spreads_nan(layer, x):
                self.outliers.add(layer)
                layer.fp8_origin = None
        called_now.add(layer)

    def _enter_block(self, flow: Dataflow, block: Any, x: Tensor) -> None:
        flow.enter_layer(x)
        for layer in block.fused_layers():
            self._note_size(layer, x, is_fused=True)

    def _note_size(self, layer: Any, x: Tensor, is_fused: bool) -> None:
        height, width = layer.weight.shape[:: -1 if stores_transposed(layer) else 1]
        self.sizes[layer] = x.numel() // x.shape[-1], width, height, is_fused


def _watchable(model: nn.Module, selection: Selection) -> tuple[list[FusedBlock], list[nn.Module]]:
    """The fused blocks, and the linear layers that run on their own."""
    modules = list(_uncompiled(model))
    converted = [module for module in modules if isinstance(module, Converted) and is_active(module)]
    fused = {layer for module in converted for layer in module.fused_layers()}
    blocks = [module for module in converted if isinstance(module, FusedBlock) and module.fused_layers()]
    candidates = set(selection.candidates.values())
    return blocks, [module for module in modules if module in candidates and module not in fused]


def _uncompiled(module: nn.Module) -> Iterator[nn.Module]:
    # Lightning unwraps a compiled LightningModule, and notes that in `_compiler_ctx`.
    is_compiled = module._compiled_call_impl is not None or vars(module).get("_compiler_ctx") is not None
    if not (is_compiled or isinstance(module, OptimizedModule)):
        yield module
        for child in module.children():
            yield from _uncompiled(child)


def _is_flushed(matrix: Tensor, role: str) -> bool:
    with torch.no_grad():
        rows = matrix.reshape(-1, matrix.shape[-1])
        return bool(flushes_rows(row_peaks(rows, TILES["elementwise"].width), E4M3, role))


def _spreads_nan(layer: Any, x: Tensor) -> bool:
    """A non-finite row spoils the scale of all. Where no gradient follows, no skipped step would show it."""
    return not (torch.is_grad_enabled() or layer.weight.requires_grad or x.isfinite().all())


class _Hook:
    """Passes a module's first input, or its output, to `function`. A copy of the module gets a dead hook."""

    def __init__(self, function: Callable[[Any, Tensor], None] | None) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any], *output: Any) -> None:
        if torch.compiler.is_compiling() or self.function is None:
            return
        value = (*output, *args, *kwargs.values())[0]
        if isinstance(value, Tensor) and is_followed(value) and not is_in_backward():  # not a recomputation
            self.function(module, value)


def _hook(
    stack: ExitStack, module: nn.Module, before: Callable[..., None], after: Callable[..., None]
) -> None:
    stack.enter_context(module.register_forward_pre_hook(_Hook(before), with_kwargs=True))
    stack.enter_context(module.register_forward_hook(_Hook(after), with_kwargs=True, prepend=True))
