"""How FSDP2 splits rows over ranks: as `torch.chunk` does, so the last shards may be short or empty."""

import torch
from torch import Tensor

from fp8lightning.optim.shards import local, sharded_like


def rows_per_rank(rows: int, ranks: int) -> int:
    return -(-rows // ranks)


def rows_on_rank(rows: int, ranks: int, rank: int) -> int:
    most = rows_per_rank(rows, ranks)
    return max(0, min(most, rows - rank * most))


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`Tensor.to(device)` that takes a DTensor's local part anywhere, whatever its mesh's device."""
    return sharded_like(local(tensor).to(device), tensor)
