"""Tensors split by rows over ranks, as FSDP2 splits parameters: the last ranks' shards may be short or empty."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory. A plain tensor is its own part."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def rows_per_rank(rows: int, ranks: int) -> int:
    return -(-rows // ranks)


def own_rows(rows: int, ranks: int, rank: int) -> slice:
    step = rows_per_rank(rows, ranks)
    return slice(min(rank * step, rows), min((rank + 1) * step, rows))


def placed_like(model: Tensor, part: Tensor, shape: torch.Size | None = None) -> Tensor:
    """`part` as this rank's share of a tensor that is split as `model` is, by default of `model`'s shape.

    The part keeps its dtype and its device, where `DTensor.from_local` would move it off the host.
    """
    if not isinstance(model, DTensor):
        return part
    shape = model.shape if shape is None else shape
    meta = TensorMeta(shape, torch.empty(shape, device="meta").stride(), part.dtype)
    return DTensor(part, DTensorSpec(model.device_mesh, model.placements, meta), requires_grad=False)


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`Tensor.to(device)` that takes a DTensor's local part anywhere, whatever its mesh's device."""
    return placed_like(tensor, local(tensor).to(device))
