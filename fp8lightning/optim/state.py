"""The state that FP8Adam keeps for one parameter: its layout, its place, and what it can be made from."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops import adam_format as fmt
from fp8lightning.ops.adam import row_pieces, write_moments
from fp8lightning.optim import shards

STATE_VERSION = 1
MIN_FP8_SIZE, MIN_FP8_WIDTH = 4096, 64
CONVERTED_AT_ONCE = 2**22


def unsupported(param: Tensor) -> str | None:
    """Why FP8Adam cannot step this parameter, if it cannot."""
    if param.dtype not in (torch.float32, *fmt.WEIGHT_LAYOUTS):
        return f"its dtype is {param.dtype}, not float32, bfloat16 or float16"
    if not shards.splits_only_rows(param):
        return f"it is placed as {param.placements}, not replicated or Shard(0)"  # type: ignore[attr-defined]
    return None


def state_layout(param: Tensor, amsgrad: bool) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """The global shape and the dtype of each state tensor but `step`. Sharding plays no part in it."""
    if reason := unsupported(param):
        raise ValueError(
            f"FP8Adam cannot step a parameter of shape {tuple(param.shape)}: {reason}. "
            f"Give that parameter to torch.optim.Adam or AdamW instead."
        )
    shape, width = param.shape, math.prod(param.shape[1:])
    is_fp8 = shape.numel() >= MIN_FP8_SIZE and width >= MIN_FP8_WIDTH
    layout = dict.fromkeys(("momentum", "rms"), (shape, fmt.CODE_DTYPE if is_fp8 else torch.float32))
    if is_fp8:
        layout["scales"] = torch.Size((shape[0], math.ceil(width / fmt.BLOCK), 3)), torch.float32
    if amsgrad:  # a maximum does not pile up rounding errors, so bf16 is enough
        layout["peak_rms"] = shape, torch.bfloat16 if is_fp8 else torch.float32
    if param.dtype in fmt.WEIGHT_LAYOUTS:
        layout["low_bits"] = shape, torch.int8
    return layout


def build_state(param: Tensor, amsgrad: bool, offload: bool, saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """New state that continues `saved`: ours or torch.optim.Adam's, sharded or full, or empty."""
    layout = state_layout(param, amsgrad)
    weight = shards.local(param)
    device = _home(weight, offload)
    pinned = offload and weight.is_cuda
    state = {
        key: torch.zeros(weight.shape[:1] + shape[1:], dtype=dtype, device=device, pin_memory=pinned)
        for key, (shape, dtype) in layout.items()
    }
    if "exp_avg_sq" in saved:
        _convert_torch_state(param, saved, state)
    elif saved:
        for key, (shape, dtype) in layout.items():
            # These two are absent if amsgrad or the weight's dtype has changed since.
            if key in saved or key not in ("peak_rms", "low_bits"):
                state[key].copy_(_saved_rows(param, saved, key, shape, dtype))
    step = torch.as_tensor(saved.get("step", 0)).to(weight.device, torch.float32, copy=True)
    return {"step": step, **{key: shards.sharded_like(rows, param) for key, rows in state.items()}}


def is_current(state: Mapping[str, Tensor], weight: Tensor, amsgrad: bool, offload: bool) -> bool:
    """False if there is no state yet, or it or the weight has been moved or cast since it was built."""
    return (
        "rms" in state
        and state["step"].device == weight.device
        and shards.local(state["rms"]).device == _home(weight, offload)
        and ("peak_rms" in state) == amsgrad
        and ("low_bits" in state) == (weight.dtype in fmt.WEIGHT_LAYOUTS)
        and not (offload and weight.is_cuda and weight.numel() and not shards.local(state["rms"]).is_pinned())
    )


def _home(weight: Tensor, offload: bool) -> torch.device:
    return torch.device("cpu") if offload else weight.device


def _saved_rows(
    param: Tensor, saved: Mapping[str, Any], key: str, shape: torch.Size, dtype: torch.dtype | None = None
) -> Tensor:
    value = saved.get(key)
    if not isinstance(value, Tensor) or value.shape != shape or dtype not in (None, value.dtype):
        found = (
            f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else f"only {sorted(saved)}"
        )
        raise ValueError(
            f"The optimizer state for a parameter of shape {tuple(param.shape)} needs {key!r} as "
            f"{dtype or 'a tensor'} {tuple(shape)}, but has {found}. Load state that FP8Adam or "
            f"torch.optim.Adam saved for the same parameters, in the same order, and do not cast it."
        )
    return shards.own_rows(value, param)


def _convert_torch_state(param: Tensor, saved: Mapping[str, Any], state: dict[str, Tensor]) -> None:
    def source(key: str) -> Tensor:
        return torch.atleast_1d(_saved_rows(param, saved, key, param.shape))

    m, v = source("exp_avg"), source("exp_avg_sq")
    peak = source("max_exp_avg_sq") if "max_exp_avg_sq" in saved else v
    for rows, start in row_pieces(v, CONVERTED_AT_ONCE):
        piece = {key: torch.atleast_1d(value)[rows] for key, value in state.items()}
        rms = v[rows].float().sqrt()
        momentum = torch.where(rms == 0, 0.0, m[rows].float() / rms)
        write_moments(piece, momentum, rms + rms * 0, shards.first_index(param) + start)  # inf -> NaN
        if "peak_rms" in piece:
            piece["peak_rms"].copy_(peak[rows].float().sqrt())
