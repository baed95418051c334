"""The norm of all gradients, wherever they are stored and however they are sharded."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fp8lightning.optim.shards import local


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    """The gradients that the optimizer's next step will read: offloaded ones, or else each `.grad`."""
    offloaded = getattr(optimizer, "gradients", None) or {}
    found = (
        offloaded.get(param, param.grad) for group in optimizer.param_groups for param in group["params"]
    )
    return [gradient for gradient in found if gradient is not None]


@torch.no_grad()
def global_norm(gradients: Iterable[Tensor], each: dict[int, Tensor] | None = None) -> Tensor:
    """The 2-norm as a plain fp32 scalar, the same on every rank, and non-finite if any gradient is.

    With sharded gradients this is a collective. It never waits for the device.
    `each` receives the norm of each gradient's local part, by that part's `id`.
    """
    gradients = list(gradients)
    by_group: dict[dist.ProcessGroup | None, list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        part = gradient.coalesce().values() if gradient.is_sparse else local(gradient)
        by_group[_shard_group(gradient)].append(part)
    if not by_group:
        return torch.zeros(())
    device = _compute_device(gradients)
    total = torch.zeros((), dtype=torch.float64, device=device)
    for group, parts in by_group.items():
        squares = _sum_of_squares(parts, device, {} if each is None else each)
        if group is not None:
            dist.all_reduce(squares, group=group)
        total += squares
    return total.sqrt().float()


def _shard_group(gradient: Tensor) -> dist.ProcessGroup | None:
    if isinstance(gradient, DTensor):
        for dim, placement in enumerate(gradient.placements):
            if placement.is_shard():
                return gradient.device_mesh.get_group(dim)
    return None


def _compute_device(gradients: list[Tensor]) -> torch.device:
    """Where the weights are, even if their gradients are offloaded."""
    for gradient in gradients:
        if isinstance(gradient, DTensor) and gradient.device_mesh.device_type == "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        if not gradient.is_cpu:
            return gradient.device
        if torch.cuda.is_initialized() and gradient.is_pinned():
            return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _sum_of_squares(parts: list[Tensor], device: torch.device, each: dict[int, Tensor]) -> Tensor:
    norms = []
    # The foreach kernel takes one dtype at a time. Offloaded gradients visit the device one by one.
    by_dtype = defaultdict(list)
    for part in parts:
        if part.device == device:
            by_dtype[part.dtype].append(part)
        else:
            norms += _norms([part.to(device, non_blocking=True)])
            each[id(part)] = norms[-1]
    for alike in by_dtype.values():
        norms += _norms(alike)
        each.update(zip(map(id, alike), norms[-len(alike) :], strict=True))
    return torch.stack(norms).double().square().sum()


def _norms(alike: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(alike, 2, dtype=torch.promote_types(alike[0].dtype, torch.float32)))
