"""What all the autograd functions here have in common."""

import torch
from torch import Tensor


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which an ordinary linear layer would give its output for `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def as_residual(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in the dtype of its sum with a layer's output in `dtype`."""
    return x if x.dtype in (dtype, torch.float32) else x.to(torch.promote_types(x.dtype, dtype))


def fresh(output: Tensor) -> Tensor:
    """The same data as a new tensor, for a forward pass to return.

    Autograd forbids in-place changes to a returned view. And torch.compile has given a zero gradient,
    silently, to a result that an in-place or no-op call had passed through.
    """
    return output.detach()


def refuse_double_backward() -> None:
    """Call first in a backward. Autograd would otherwise silently take its results for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "FP8 layers have no second derivative, and this backward pass has create_graph=True, as for a "
            "gradient penalty. Keep the layers that it goes through in high precision with `exclude`."
        )
