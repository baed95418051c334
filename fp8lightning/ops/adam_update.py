"""The Adam update as an op: its definition, its kernel, and their comparison on a small weight."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8lightning.ops import adam_format as fmt
from fp8lightning.ops.adam import AdamSettings, adam_definition, read_moments
from fp8lightning.ops.adam_kernel import adam_kernel, width_multiple
from fp8lightning.ops.dispatch import op

_ROWS = 19  # more than one program, and a last one that is not full
_WIDTH_OF_MULTIPLE = {fmt.BLOCK: 256, 16: 208, 1: 201}


def _variant(
    weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], step: Tensor, s: AdamSettings, _: int
) -> Hashable:
    tensors = {"weight": weight, "grad": grad, **state}
    layout = [(key, tensor.dtype, tensor.data_ptr() % 16 == 0) for key, tensor in tensors.items()]
    return width_multiple(weight, state), bool(s.l2_penalty), *layout


def assert_same_update(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], lr: float) -> None:
    """Compare a "weight" and its state after one update. Last bits differ, and tip a few roundings."""
    weights = [
        fmt.join_weight(side["weight"], side["low_bits"]) if "low_bits" in side else side["weight"]
        for side in (actual, expected)
    ]
    torch.testing.assert_close(*weights, rtol=2**-14, atol=lr * 1e-3, equal_nan=True)
    (momentum, rms), (right_momentum, right_rms) = read_moments(actual), read_moments(expected)
    if "scales" in expected:
        one_step = 0.07 * right_momentum.nan_to_num(0.0).abs().max().item()
        torch.testing.assert_close(momentum, right_momentum, rtol=0, atol=one_step, equal_nan=True)
        torch.testing.assert_close(rms, right_rms, rtol=0.3, atol=fmt.TINY, equal_nan=True)
    for key, pair in {"momentum": (momentum, right_momentum), "rms": (rms, right_rms)}.items():
        close = torch.isclose(*pair, rtol=1e-3, atol=fmt.TINY, equal_nan=True)
        if (wrong := int((~close).sum())) > 0.05 * close.numel():
            raise AssertionError(f"{wrong} of {close.numel()} entries of {key} differ")
    if "peak_rms" in expected:
        peaks = actual["peak_rms"], expected["peak_rms"]
        torch.testing.assert_close(*peaks, rtol=2**-7, atol=fmt.TINY, equal_nan=True)


def _check(kernel: Callable[..., None], definition: Callable[..., None], *args: Any) -> None:
    weight, grad, state, _, settings, _ = args
    like, l2_penalty = {"weight": weight, "grad": grad, **state}, bool(settings.l2_penalty)
    rows, width = _ROWS, _WIDTH_OF_MULTIPLE[width_multiple(weight, state)]
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys(like, (rows, width)) | {"scales": (rows, -(-width // fmt.BLOCK), 3)}
    expected = {key: torch.zeros(shapes[key], dtype=like[key].dtype, device="cpu") for key in like}

    def randn() -> Tensor:
        return torch.randn(rows, width, generator=generator, dtype=torch.float32, device="cpu")

    def update(function: Callable[..., None], tensors: Mapping[str, Tensor], step: int, skip: int) -> None:
        device = tensors["weight"].device
        values = torch.tensor([[step], [0.01], [-0.5], [skip]], dtype=torch.float32, device=device)
        count, lr, grad_factor, skipped = (value.clone()[0] for value in values)  # aligned, as real ones are
        settings = AdamSettings(lr, grad_factor, skipped, 0.9, 0.99, 1e-6, 1e-3 * l2_penalty, 0.1)
        state = {key: value for key, value in tensors.items() if key not in ("weight", "grad")}
        function(tensors["weight"], tensors["grad"], state, count, settings, 2**31 + 5)

    expected["weight"].copy_(randn())
    sizes = randn().mul(2).exp() * (randn() > -1.5)
    sizes[1::2, 0] *= 1e-12  # blocks that span the widest range
    for step, skip in ((1, 0), (2, 1), (40, 0)):
        expected["grad"].copy_(randn() * sizes)
        if step > 2:
            expected["grad"][0, 3], expected["grad"][-1, -1] = torch.inf, torch.nan
        actual = {key: _aligned_like(like[key], value) for key, value in expected.items()}
        update(kernel, actual, step, skip)
        update(definition, expected, step, skip)
        assert_same_update({key: value.cpu() for key, value in actual.items()}, expected, lr=0.01)


def _aligned_like(like: Tensor, values: Tensor) -> Tensor:
    offset = int(like.data_ptr() % 16 != 0)
    return like.new_empty(values.numel() + offset)[offset:].view(values.shape).copy_(values)


adam_update = op(adam_kernel, _variant, _check)(adam_definition)
