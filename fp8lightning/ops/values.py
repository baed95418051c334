"""The matrices that a cast kernel computes on the fly, so that they never reach memory in 16 bits."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor


def plain(*parts: Tensor) -> Tensor:
    """One to three matrices, stacked."""
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).float()


def norm(x: Tensor, rstd: Tensor, gain: Tensor) -> Tensor:
    """RMS normalization, given the reciprocal of each row's RMS."""
    return x.float() * rstd[:, None] * gain.float()


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return F.silu(gate) * up


def swiglu_grad(gate_up: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `gate_up`, given that of `swiglu(gate_up)`."""
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    return torch.cat((grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu), dim=1)


def softmax_grad(logits: Tensor, log_sum_exp: Tensor, targets: Tensor) -> Tensor:
    """The gradient of each row's cross entropy; zero where the target is negative."""
    hit = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    grad = (logits.float() - log_sum_exp[:, None]).exp() - hit.float()
    return torch.where(targets[:, None] >= 0, grad, 0.0)


VALUES: dict[str, Callable[..., Tensor]] = {
    function.__name__: function for function in (plain, norm, swiglu, swiglu_grad, softmax_grad)
}


def shape_of(op: str, inputs: Sequence[Tensor]) -> tuple[int, int]:
    height, width = inputs[0].shape
    if op == "plain":
        height = sum(part.shape[0] for part in inputs)
    return height, width // 2 if op == "swiglu" else width


def inputs_for_rows(op: str, inputs: Sequence[Tensor], rows: slice) -> list[Tensor]:
    """The inputs from which `op` computes only those rows."""
    if op == "plain":
        firsts = accumulate((len(part) for part in inputs), initial=0)
        return [
            part[max(0, rows.start - first) : max(0, rows.stop - first)]
            for part, first in zip(inputs, firsts, strict=False)
        ]
    if op == "norm":
        return [inputs[0][rows], inputs[1][rows], inputs[2]]
    return [each[rows] for each in inputs]
