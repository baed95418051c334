"""The native back end: our own casts round cuBLAS's FP8 matmul, and fused layers."""

from typing import Any

import torch
from torch import nn

from fp8lightning.backends.base import Backend
from fp8lightning.backends.options import Options, check_choice
from fp8lightning.backends.selection import OUTPUT_LAYER, Selection
from fp8lightning.layers.block import TESTED_BLOCKS, FusedBlock
from fp8lightning.layers.converted import is_active
from fp8lightning.layers.forward_code import UNTESTED, code_of
from fp8lightning.layers.head_matrix import HeadMatrix
from fp8lightning.layers.linear import FP8Linear, NativeEngine, stores_transposed
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.norm import FusedRMSNorm, is_tested_norm
from fp8lightning.ops.fp8 import E4M3, E5M2


class NativeBackend(Backend):
    _has_fused_mlps = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        check_choice("scaling for backend='native':", options.scaling or "tensorwise", ["tensorwise"])
        self.fast_accum, grad_format = options.fast_accum or "forward", options.grad_format or "e5m2"
        self.grad_dtype = E4M3 if grad_format == "e4m3" else E5M2
        self.summary = (
            f"tensorwise scaling, {grad_format.upper()} gradients, fast accumulation: {self.fast_accum}"
        )
        self.resolved_options |= {
            "scaling": "tensorwise",
            "fast_accum": self.fast_accum,
            "grad_format": grad_format,
            "recompute_mlp": options.recompute_mlp,
            "head_chunk": options.head_chunk,
        }

    def engine(self, name: str, layer: nn.Module) -> NativeEngine:
        return NativeEngine(self._matrix(name, stores_transposed(layer)))

    def head_engine(self, name: str, layer: nn.Module) -> NativeEngine:
        return NativeEngine(HeadMatrix(name, self.guesses, self.fast_accum, stores_transposed(layer)))

    def convert(self, module: nn.Module, kind: str, name: str) -> None:
        prefix = f"{name}." if name else ""
        if kind == "norm":
            self.mix_in(module, kind, name, FusedRMSNorm)
        elif kind == "block":
            self.mix_in(
                module, kind, name, FusedBlock,
                fp8_qkv=self._matrix(f"{prefix}self_attn.qkv_proj"),
                fp8_up=self._matrix(f"{prefix}mlp.gate_up_proj"),
                fp8_recompute_mlp=self.options.recompute_mlp,
            )  # fmt: skip
        elif kind in ("causal_lm", "causal_lm_with_fp8_head_backward"):
            from fp8lightning.layers.causal_lm import FusedCausalLM  # it imports transformers

            head = (
                None if kind == "causal_lm" else HeadMatrix(f"{prefix}lm_head", self.guesses, self.fast_accum)
            )
            self.mix_in(
                module,
                kind,
                name,
                FusedCausalLM,
                fp8_head_chunk=self.options.head_chunk,
                fp8_head_backward=head,
            )
        else:
            super().convert(module, kind, name)

    def finish(self, model: nn.Module, device: torch.device, selection: Selection) -> dict[str, str]:
        outcomes: dict[str, str] = {}
        for name, module in model.named_modules() if self.options.fuse else ():
            prefix, children = f"{name}." if name else "", module._modules.keys()
            is_block, is_causal_lm = children >= {"self_attn", "mlp"}, children >= {"model", "lm_head"}
            if (is_block or is_causal_lm) and any(is_active(part, FP8Linear) for part in module.modules()):
                if is_block:
                    outcomes |= self._fuse_block(module, name, prefix)
                elif hasattr(type(module), "loss_function"):  # as every transformers model has
                    outcomes[name] = self._fuse_head(
                        module, name, selection.high_precision.get(f"{prefix}lm_head")
                    )
        self._has_fused_mlps |= any(name.endswith("mlp") and how == "fused" for name, how in outcomes.items())
        if self.options.recompute_mlp and not self._has_fused_mlps:
            raise ValueError(
                "recompute_mlp needs fused MLPs, and this model has none. "
                "Leave it off and use activation checkpointing."
            )
        return outcomes

    def _fuse_block(self, block: Any, name: str, prefix: str) -> dict[str, str]:
        if code_of(block).digest not in TESTED_BLOCKS:
            return {name: f"not fused: {UNTESTED}"}
        self._fuse_norms(block, name)
        self.convert(block, "block", name)
        return {
            prefix + half: "fused" if obstacle is None else f"not fused: {obstacle}"
            for half, obstacle in zip(("self_attn", "mlp"), block.obstacles(), strict=True)
        }

    def _fuse_head(self, model: Any, name: str, why_head_is_not_fp8: str | None) -> str:
        from fp8lightning.layers.causal_lm import TESTED_CAUSAL_LMS

        if code_of(model).digest not in TESTED_CAUSAL_LMS:
            return f"full logits: {UNTESTED}"
        self._fuse_norms(model, name)
        fp8_backward = self.options.fp8_head_backward and why_head_is_not_fp8 == OUTPUT_LAYER
        self.convert(model, "causal_lm_with_fp8_head_backward" if fp8_backward else "causal_lm", name)
        if obstacle := model.obstacle():
            return f"full logits: {obstacle}"
        return "head and loss in chunks" + (", with the head's backward pass in FP8" if fp8_backward else "")

    def _fuse_norms(self, module: nn.Module, name: str) -> None:
        for path, part in module.named_modules(prefix=name):
            if "variance_epsilon" in vars(part) and is_tested_norm(part):
                self.convert(part, "norm", path)

    def _matrix(self, name: str, stored_transposed: bool = False) -> FP8Matrix:
        return FP8Matrix(name, self.guesses, self.grad_dtype, self.fast_accum, stored_transposed)
