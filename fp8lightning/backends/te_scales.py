"""Transformer Engine's scales in plain PyTorch, for the monitor. Its own casts would disturb delayed ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.layers.observed_casts import Scales
from fp8lightning.ops.fp8 import E4M3, E5M2, scale_for
from fp8lightning.ops.quantizer import Quantizer

# For each role: the recipe's settings, its blocks' dimensions, and where `te.Linear` keeps a delayed scale.
_ROLES = {
    "input": ("fp8_quant_fwd_inp", "x_block_scaling_dim", "scaling_fwd", 0),
    "weight": ("fp8_quant_fwd_weight", "w_block_scaling_dim", "scaling_fwd", 1),
    "gradient": ("fp8_quant_bwd_grad", "grad_block_scaling_dim", "scaling_bwd", 0),
}


def dtypes_of(recipe: Any) -> dict[str, torch.dtype]:
    return {"input": E4M3, "weight": E4M3, "gradient": E4M3 if recipe.fp8_format.name == "E4M3" else E5M2}


def scales_of(recipe: Any, linear: Any, quantizer: Quantizer, matrix: Tensor) -> Scales:
    """Those with which `linear` casts the rows of `matrix`."""
    settings, block_dimensions, direction, index = _ROLES[quantizer.role]
    block = len(matrix), matrix.shape[1]
    if recipe.delayed():
        return Scales(linear.fp8_meta[direction].scale[index].view(1, 1), block)
    if recipe.mxfp8():
        block = 32 if quantizer.role == "weight" and recipe.enable_2d_quantization else 1, 32
    elif recipe.float8_block_scaling():
        block = 128 if getattr(recipe, block_dimensions) == 2 else 1, 128
    if recipe.float8_current_scaling():
        amax = torch.linalg.vector_norm(matrix, torch.inf).float().view(1, 1)
    else:
        amax = F.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0].float()
    if recipe.mxfp8() or getattr(recipe, settings).power_2_scale:
        return Scales(scale_for(amax, quantizer.dtype), block)
    return Scales((torch.finfo(quantizer.dtype).max / amax).clamp(max=torch.finfo(amax.dtype).max), block)
