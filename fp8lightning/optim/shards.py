"""This rank's rows of a DTensor, and DTensors that are sharded like a parameter."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def rows_per_rank(rows: int, ranks: int) -> int:
    """Rows are split as by `torch.chunk`, so the last shards may be short or empty."""
    return -(-rows // ranks)


def rows_on_rank(rows: int, ranks: int, rank: int) -> range:
    most = rows_per_rank(rows, ranks)
    return range(min(rows, rank * most), min(rows, (rank + 1) * most))


def splits_only_rows(param: Tensor) -> bool:
    return not isinstance(param, DTensor) or all(
        place.is_replicate() or (type(place) is Shard and place.dim == 0) for place in param.placements
    )


def first_row(param: Tensor) -> int:
    """The row of the full parameter at which this rank's shard starts."""
    if not isinstance(param, DTensor):
        return 0
    mesh, start, rows = param.device_mesh, 0, param.shape[0] if param.ndim else 1
    for dim, place in enumerate(param.placements):
        if place.is_shard():
            mine = rows_on_rank(rows, mesh.size(dim), mesh.get_local_rank(dim))
            start, rows = start + mine.start, len(mine)
    return start


def first_index(param: Tensor) -> int:
    """The same, counted in entries."""
    return first_row(param) * math.prod(param.shape[1:]) if isinstance(param, DTensor) else 0


def own_rows(tensor: Tensor, param: Tensor) -> Tensor:
    """The rows of `tensor`, full or distributed, that belong to this rank's shard of `param`."""
    if not isinstance(param, DTensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    if not isinstance(tensor, DTensor):
        return tensor.narrow(0, first_row(param), len(local(param))) if tensor.ndim else tensor
    if tensor.placements != param.placements:
        tensor = tensor.redistribute(placements=param.placements)
    return local(tensor)


def sharded_like(rows: Tensor, param: Tensor) -> Tensor:
    """This rank's `rows` as part of a tensor that is distributed like `param`."""
    if not isinstance(param, DTensor):
        return rows
    # Not `DTensor.from_local`: it would move offloaded state back to the mesh's device.
    full = torch.empty(param.shape[:1] + rows.shape[1:], device="meta")
    spec = DTensorSpec(param.device_mesh, param.placements, TensorMeta(full.shape, full.stride(), rows.dtype))
    return DTensor(rows, spec, requires_grad=False)
