"""Causal attention that keeps packed examples apart, for transformers' attention interface.

transformers builds no mask for an implementation that it does not know, and passes a model's extra keyword
arguments on to it. Those say where the examples lie: `packed_lengths` on the host and `packed_offsets` on the
device, both over all rows laid end to end.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_LARGEST_VARLEN_HEAD = 256
_LONGEST_MULTIPLE = 128  # cuDNN builds a plan for each value of the longest length


class CannotPack(ValueError):
    pass


def use_packed_attention(model: Any) -> None:
    """From now on, every forward pass needs `position_ids`, `packed_lengths` and `packed_offsets`."""
    config = model.config
    is_eager = config.get_text_config()._attn_implementation == "eager"
    name = "packed_eager" if is_eager else "packed"
    AttentionInterface.register(name, partial(packed_attention, is_eager=is_eager))
    config._attn_implementation = name


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [rows, heads, length, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    is_eager: bool,
    packed_lengths: tuple[int, ...] = (),
    packed_offsets: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Returns [rows, length, heads, head size]."""
    if packed_offsets is None:
        raise CannotPack("it does not pass the examples' borders on to its attention")
    if attention_mask is not None:
        raise CannotPack("it makes an attention mask of its own")
    rows, _, length, _ = query.shape
    window = options.get("sliding_window")
    window = window if window and window < max(packed_lengths) else None
    # Only a model's eager attention applies soft caps and attention sinks.
    is_eager = is_eager or any(options.get(name) is not None for name in ("softcap", "s_aux"))
    attend = partial(_attend, module, is_eager, window, options)
    # Rows that each hold one example need no mask, and SDPA's kernels are the fastest for them.
    is_unpacked = len(packed_lengths) == rows
    if is_unpacked and not window:
        return attend(query, key, value), None
    flat = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]  # [tokens, heads, head size]
    if not is_eager and not options.get("dropout") and (dtype := _varlen_dtype(query, value)):
        q, k, v = (x.to(dtype) for x in flat)
        output = _varlen(q, k, v, packed_offsets, max(packed_lengths), options.get("scaling"), window)
    elif is_unpacked:
        return attend(query, key, value), None
    else:
        # The mask is block-diagonal. One block at a time, its cost is not quadratic in the packed length.
        blocks = zip(*(x.split(packed_lengths) for x in flat), strict=True)
        output = torch.cat([attend(*(x.transpose(0, 1)[None] for x in block))[0] for block in blocks])
    return output.unflatten(0, (rows, length)), None


def _varlen_dtype(query: Tensor, value: Tensor) -> torch.dtype | None:
    """The dtype that variable-length attention would run in, if it can run."""
    if not query.is_cuda:
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    size = query.shape[-1]
    fits = size == value.shape[-1] and size % 8 == 0 and size <= _LARGEST_VARLEN_HEAD
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return dtype if fits and is_recent and dtype in (torch.bfloat16, torch.float16) else None


def _varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    longest: int,
    scale: float | None,
    window: int | None,
) -> Tensor:
    longest = min(len(query), longest + -longest % _LONGEST_MULTIPLE)
    reach = (window - 1 if window else -1, 0)  # transformers' window counts the query's own token
    output = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=reach, enable_gqa=True
    )
    assert isinstance(output, Tensor)
    return output


def _attend(
    module: nn.Module,
    is_eager: bool,
    window: int | None,
    options: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """The model's own attention, on rows that each hold one example."""
    length, mask = query.shape[2], None
    if is_eager or (window and window < length):
        hidden = query.new_full((1, 1, length, length), torch.finfo(query.dtype).min)
        mask = hidden.triu(1) + hidden.tril(-window) if window else hidden.triu(1)
    function = _eager_attention(module) if is_eager else sdpa_attention_forward
    return function(module, query, key, value, mask, **options)[0]


def _eager_attention(module: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    own = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))
    return sys.modules[own.__module__].eager_attention_forward
