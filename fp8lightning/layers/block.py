"""A decoder block that has the code of Llama's. Its attention and its MLP are fused independently."""

from typing import Any

from torch import Tensor, nn

from fp8lightning.layers.attention import attention_half, attention_obstacle, can_serve, qkv_layers
from fp8lightning.layers.converted import Converted
from fp8lightning.layers.forward_code import code_of
from fp8lightning.layers.linear import matrix_of
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.mlp import mlp_half, mlp_obstacle, up_layers

# By the digest of the forward's code, the defaults of the arguments that it passes on to the attention.
_DEFAULTS = {"attention_mask": None, "position_ids": None, "use_cache": False, "position_embeddings": None}
TESTED_BLOCKS = {
    "7823ea3b988d9f57": _DEFAULTS | {"cache": None},
    "6ad1ab22c7319e87": _DEFAULTS | {"past_key_values": None},
}


class FusedBlock(Converted):
    """A half that cannot run fused now, or cannot serve a call, runs its own modules."""

    fp8_qkv: FP8Matrix
    fp8_up: FP8Matrix
    fp8_recompute_mlp: bool
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def obstacles(self) -> tuple[str | None, str | None]:
        """What keeps the attention, and the MLP, from running fused."""
        return (
            attention_obstacle(self.input_layernorm, self.self_attn),
            mlp_obstacle(self.post_attention_layernorm, self.mlp),
        )

    def joined_layers(self) -> list[tuple[FP8Matrix, tuple[nn.Module, ...]]]:
        """Each group of linear layers that is multiplied as one matrix."""
        halves = (self.fp8_qkv, qkv_layers, self.self_attn), (self.fp8_up, up_layers, self.mlp)
        return [
            (matrix, layers(half))
            for (matrix, layers, half), obstacle in zip(halves, self.obstacles(), strict=True)
            if obstacle is None
        ]

    def fused_layers(self) -> list[nn.Module]:
        halves = zip((self.self_attn, self.mlp), self.obstacles(), strict=True)
        return [x for half, obstacle in halves if not obstacle for x in half.children() if matrix_of(x)]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x, defaults = hidden_states, TESTED_BLOCKS.get(code_of(self).digest)
        if (
            not self.runs_fp8()
            or defaults is None
            or args
            or x.numel() == 0
            or ("past_key_values" in kwargs and "cache" in defaults)  # a wrapper of the forward renames it
        ):
            return super().forward(x, *args, **kwargs)

        norm, attention, kwargs = self.input_layernorm, self.self_attn, defaults | kwargs
        if attention_obstacle(norm, attention) is None and can_serve(attention, x, kwargs):
            x = attention_half(x, norm, attention, self.fp8_qkv, kwargs)
        else:
            attended, _ = attention(hidden_states=norm(x), **kwargs)
            x = x + attended

        norm, mlp = self.post_attention_layernorm, self.mlp
        if mlp_obstacle(norm, mlp) is None:
            rows = mlp_half(x.flatten(0, -2), norm, mlp, self.fp8_up, self.fp8_recompute_mlp)
            return rows.view_as(hidden_states)
        x = x.view_as(hidden_states)
        return x + mlp(norm(x))
