"""A Llama-like Hugging Face decoder block, run through the fused layers."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fp8lightning.layers.families import Family, family_of
from fp8lightning.layers.linear import FP8Linear, NativeLinear
from fp8lightning.layers.matmuls import Matmuls, compute_dtype
from fp8lightning.layers.mixin import Mixin, is_active, is_watched, plain_class
from fp8lightning.layers.mlp import GatedMLP
from fp8lightning.layers.norm import FusedRMSNorm
from fp8lightning.layers.qkv import ProjectQKV, Rotate

# Transformers leaves this hook on attention modules once any hidden state has been asked for.
_RECORDER = "output_capturing_hook"


@dataclass
class BlockState:
    family: Family
    qkv: Matmuls
    gate_up: Matmuls
    recompute_mlp: bool
    eager_attention: Callable[..., tuple[Tensor, Any]]

    @classmethod
    def create(
        cls, name: str, block: nn.Module, grad_dtype: torch.dtype, fast_accum: str, recompute_mlp: bool
    ) -> "BlockState":
        family = family_of(block, "DecoderLayer")
        assert family is not None
        return cls(
            family,
            Matmuls(f"{name}.self_attn.qkv_proj", grad_dtype, fast_accum),
            Matmuls(f"{name}.mlp.gate_up_proj", grad_dtype, fast_accum),
            recompute_mlp,
            sys.modules[plain_class(block).__module__].eager_attention_forward,
        )


class FusedBlock(Mixin):
    """Mixed into a decoder layer. Any call that it cannot serve goes to the layer's own forward."""

    fp8: BlockState | None
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def joined_layers(self) -> list[tuple[Matmuls, tuple[Any, ...]]]:
        """Each group of linear layers that is multiplied as one matrix."""
        assert self.fp8 is not None
        attention, mlp = self.self_attn, self.mlp
        return [
            (self.fp8.qkv, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (self.fp8.gate_up, (mlp.gate_proj, mlp.up_proj)),
        ]

    def obstacle(self) -> str | None:
        """What keeps the block, as it is now, from running fused."""
        attention, mlp = self.self_attn, self.mlp
        if self.fp8 is None:
            return "fusing is off"
        if family_of(attention, "Attention") is None or family_of(mlp, "MLP") is None:
            return "its attention or MLP is of another class"
        norms = [self.input_layernorm, self.post_attention_layernorm]
        if self.fp8.family.head_norms:
            norms += [attention.q_norm, attention.k_norm]
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        mlp_layers = [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        if not all(is_active(norm, FusedRMSNorm) for norm in norms):
            return "a norm is of another class"
        if not all(isinstance(x, FP8Linear) and isinstance(x.fp8, NativeLinear) for x in qkv + mlp_layers):
            return "a projection is excluded or has an adapter"
        if type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
            return "its activation is not SiLU"
        if any(x.bias is not None for x in mlp_layers) or len({x.bias is None for x in qkv}) > 1:
            return "its MLP has biases, or only some of q, k and v have"
        if is_watched(attention, _RECORDER) or any(
            is_watched(part) for part in [mlp, mlp.act_fn, *norms, *qkv, *mlp_layers]
        ):
            return "a module inside it has hooks"
        return None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or self.obstacle() is not None or not self._can_serve(hidden_states, kwargs):
            return super().forward(hidden_states, *args, **kwargs)
        assert self.fp8 is not None
        dtype, training = compute_dtype(hidden_states), torch.is_grad_enabled()
        residual, attended = self._attend(hidden_states, dtype, training, **kwargs)
        mlp, norm = self.mlp, self.post_attention_layernorm
        return GatedMLP.apply(
            residual, attended, norm.weight,
            mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight, self.fp8.gate_up,
            mlp.down_proj.fp8, norm.variance_epsilon, dtype, training, self.fp8.recompute_mlp,
        )  # fmt: skip

    def _can_serve(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        attention, angles = self.self_attn, kwargs.get("position_embeddings")
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        return (
            x.dim() == 3
            and x.numel() > 0
            and angles is not None
            and all(t.shape[1:] == (x.shape[1], attention.head_dim) and not t.requires_grad for t in angles)
            and angles[0].shape[0] in (1, x.shape[0])
            # Most configs make such a cache even in training, so it must not cost the fast path.
            and (cache is None or type(cache).__name__ == "DynamicCache")
            and not kwargs.get("output_attentions", attention.config.output_attentions)
        )

    def _attend(
        self,
        x: Tensor,
        dtype: torch.dtype,
        training: bool,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the cache's name in older releases of transformers
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """x, for the skip connection, and the attention's output."""
        assert self.fp8 is not None
        attention, norm, family = self.self_attn, self.input_layernorm, self.fp8.family
        layers = attention.q_proj, attention.k_proj, attention.v_proj
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        q, k, v, residual = ProjectQKV.apply(
            x, norm.weight, bias, *[layer.weight for layer in layers],
            *((None, None) if family.head_norms else position_embeddings),
            self.fp8.qkv, attention.head_dim, norm.variance_epsilon, dtype, training,
        )  # fmt: skip
        if family.head_norms:
            q = Rotate.apply(attention.q_norm.normalize(q, dtype), *position_embeddings)
            k = Rotate.apply(attention.k_norm.normalize(k, dtype), *position_embeddings)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        cache = past_key_values if cache is None else cache
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)

        if family.sliding_window is not None:
            kwargs["sliding_window"] = family.sliding_window(attention)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            attention.config._attn_implementation, self.fp8.eager_attention
        )
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed, _ = attend(
            attention, q, k, v, attention_mask, dropout=dropout, scaling=attention.scaling, **kwargs
        )
        return residual, attention.o_proj(mixed.reshape(x.shape[0], x.shape[1], -1))
