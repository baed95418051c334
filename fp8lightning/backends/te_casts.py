"""Transformer Engine's casts in plain PyTorch, for the monitor. Its own would disturb delayed scaling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.ops.fp8 import E4M3, E5M2, decode, quantize, scale_for
from fp8lightning.ops.site import Site

# For each role: the recipe's settings, its blocks' dimensions, and where `te.Linear` keeps a delayed scale.
_ROLES = {
    "input": ("fp8_quant_fwd_inp", "x_block_scaling_dim", "scaling_fwd", 0),
    "weight": ("fp8_quant_fwd_weight", "w_block_scaling_dim", "scaling_fwd", 1),
    "gradient": ("fp8_quant_bwd_grad", "grad_block_scaling_dim", "scaling_bwd", 0),
}


def dtypes_of(recipe: Any) -> dict[str, torch.dtype]:
    return {"input": E4M3, "weight": E4M3, "gradient": E4M3 if recipe.fp8_format.name == "E4M3" else E5M2}


def rounded(recipe: Any, linear: Any, site: Site, values: Tensor) -> Tensor:
    """`values` after the cast that `linear` makes of their rows."""
    settings, block_dimensions, direction, index = _ROLES[site.role]
    if recipe.delayed():
        scale = linear.fp8_meta[direction].scale[index]
    elif recipe.mxfp8():
        is_square = site.role == "weight" and recipe.enable_2d_quantization
        scale = scale_for(_block_amax(values, 32, is_square), site.dtype)
    else:
        amax = values.abs().amax()
        if recipe.float8_block_scaling():
            amax = _block_amax(values, 128, getattr(recipe, block_dimensions) == 2)
        if getattr(recipe, settings).power_2_scale:
            scale = scale_for(amax, site.dtype)
        else:
            scale = (torch.finfo(site.dtype).max / amax).clamp(max=torch.finfo(amax.dtype).max)
    return decode(quantize(values, scale, site.dtype)) / scale


def _block_amax(values: Tensor, width: int, is_square: bool) -> Tensor:
    """For each entry, the largest magnitude in its block."""
    height = width if is_square else 1
    amax = F.max_pool2d(values.abs()[None], (height, width), ceil_mode=True)[0]
    return amax.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(values), : values.shape[1]]
