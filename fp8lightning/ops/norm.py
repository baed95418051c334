"""The parts of RMS normalization that need whole rows. `values.norm` is the rest."""

from torch import Tensor

from fp8lightning.ops.dispatch import op


@op("norm")
def add_and_rstd(x: Tensor, delta: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """`x + delta` in x's dtype, and the reciprocal of the RMS of each of its rows."""
    if delta is not None:
        x = (x.float() + delta).to(x.dtype)
    return x, (x.float().square().mean(1) + eps).rsqrt()


@op("norm")
def norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, gain: Tensor, skip_grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of x, with that of its skip connection added, and of the gain (in float32)."""
    unit, scaled = x.float() * rstd[:, None], grad.float() * gain.float()
    x_grad = (scaled - unit * (scaled * unit).mean(1, keepdim=True)) * rstd[:, None]
    if skip_grad is not None:
        x_grad += skip_grad
    return x_grad.to(x.dtype), (grad.float() * unit).sum(0)
