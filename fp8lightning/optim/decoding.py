"""FP8Adam's saved state as torch.optim.Adam's, for a run that leaves FP8."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8lightning.formats import check_version
from fp8lightning.ops import adam_format as fmt
from fp8lightning.ops.adam import read_moments, row_pieces
from fp8lightning.optim import shards
from fp8lightning.optim.adam import VERSION_KEY
from fp8lightning.optim.state import CONVERTED_AT_ONCE, STATE_VERSION


def is_fp8_state(saved: Mapping[str, Any]) -> bool:
    return any(VERSION_KEY in group for group in saved["param_groups"])


def decode_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """FP8Adam's `state_dict()` as torch's Adam or AdamW would have saved it, in fp32 and sharded alike."""
    groups = [dict(group) for group in saved["param_groups"]]
    for group in groups:
        check_version("This optimizer state", group.pop(VERSION_KEY, STATE_VERSION), STATE_VERSION)
    states = {key: _decode(state) if "rms" in state else state for key, state in saved["state"].items()}
    return {**saved, "state": states, "param_groups": groups}


def _decode(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    like = shards.local(state["rms"])
    stored = {key: torch.atleast_1d(shards.local(value)) for key, value in state.items() if key != "step"}
    m, v = (torch.empty_like(like, dtype=torch.float32) for _ in range(2))
    for rows, _ in row_pieces(stored["rms"], CONVERTED_AT_ONCE):
        momentum, rms = read_moments({key: value[rows] for key, value in stored.items()})
        torch.atleast_1d(m)[rows], torch.atleast_1d(v)[rows] = momentum * rms, rms.square()
    # Where v underflows beneath a live m, Adam's step would be m / eps.
    moments = {"exp_avg": m.masked_fill_(v == 0, 0), "exp_avg_sq": v}
    if "peak_rms" in state:
        moments["max_exp_avg_sq"] = shards.local(state["peak_rms"]).float().square()
    sharded = {key: shards.sharded_like(value, state["rms"]) for key, value in moments.items()}
    return {"step": state["step"].to("cpu", copy=True), **sharded}


@torch.no_grad()
def joined_weight(weight: Tensor, low_bits: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight that was trained in the 16-bit `dtype`, with its 8 further bits, in fp32 and sharded alike."""
    high = shards.local(weight).to(dtype)
    low = shards.own_rows(low_bits, weight).to(high.device)
    return shards.sharded_like(fmt.join_weight(high, low), weight)


def trained_dtype(weights: list[Tensor]) -> torch.dtype | None:
    """The 16-bit dtype that these fp32 weights were loaded from, if any."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(part.to(dtype).float(), part) for part in map(shards.local, weights)):
            return dtype
    return None
