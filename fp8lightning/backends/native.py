"""The native back end: our own casts round cuBLAS's FP8 matmul, and fused layers."""

from typing import Any

import torch
from torch import nn

from fp8lightning.backends.base import Backend
from fp8lightning.backends.options import Options, check_choice
from fp8lightning.layers.centred import CentredLinear
from fp8lightning.layers.families import family_of
from fp8lightning.layers.linear import FP8Linear, NativeLinear, is_transposed
from fp8lightning.layers.mixin import is_active, mix_in
from fp8lightning.layers.norm import FusedRMSNorm
from fp8lightning.ops.fp8 import E4M3, E5M2


class NativeBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        check_choice("scaling for backend='native':", options.scaling or "tensorwise", ["tensorwise"])
        self.fast_accum = options.fast_accum or "forward"
        self.grad_dtype = E4M3 if options.grad_format == "e4m3" else E5M2
        grad_format = (options.grad_format or "e5m2").upper()
        self.summary = f"tensorwise scaling, {grad_format} gradients, fast accumulation: {self.fast_accum}"

    def engine(self, name: str, layer: nn.Module) -> NativeLinear:
        return NativeLinear(name, self.grad_dtype, self.fast_accum, is_transposed(layer))

    def head_engine(self, name: str, layer: nn.Module) -> CentredLinear:
        return CentredLinear(name, self.fast_accum, is_transposed(layer))

    def finish(self, model: nn.Module, device: torch.device) -> dict[str, str]:
        outcomes = {}
        for name, module in model.named_modules():
            if self.options.fuse and (outcome := self._fuse(name, module)):
                outcomes[name] = outcome
        if self.options.recompute_mlp and "fused" not in outcomes.values():
            raise ValueError(
                "recompute_mlp needs fused decoder blocks, and this model has none. "
                "Leave it off and use activation checkpointing."
            )
        return outcomes

    def _fuse(self, name: str, module: Any) -> str | None:
        is_block, is_causal_lm = family_of(module, "DecoderLayer"), family_of(module, "ForCausalLM")
        if not (is_block or is_causal_lm) or not any(is_active(m, FP8Linear) for m in module.modules()):
            return None
        # Imported here: they import transformers, which such a model has loaded already.
        from fp8lightning.layers.block import BlockState, FusedBlock
        from fp8lightning.layers.causal_lm import FusedCausalLM

        for part in module.modules():
            if family_of(part, "RMSNorm"):
                mix_in(part, FusedRMSNorm, True)
        if is_block:
            state = BlockState.create(
                name, module, self.grad_dtype, self.fast_accum, self.options.recompute_mlp
            )
            mix_in(module, FusedBlock, state)
            return f"not fused: {module.obstacle()}" if module.obstacle() else "fused"
        mix_in(module, FusedCausalLM, self.options.head_chunk)
        return f"whole logits: {module.obstacle()}" if module.obstacle() else "head and loss in chunks"
