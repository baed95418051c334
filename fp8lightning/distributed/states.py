"""Weights and optimizer state on their way between a checkpoint, the host and the shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import empty as empty_dtensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from fp8lightning.distributed.checkpoint import map_values
from fp8lightning.optim.adam import FP8Adam
from fp8lightning.optim.shards import local, own_rows, rows_on_rank, sharded_like

_COUNTERS = ("step", "mu_product", "eta", "mu")  # of torch's optimizers


def empty_on_host(mesh: DeviceMesh, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A DTensor that is split as a parameter with as many rows would be."""
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0) if shape else Replicate()]
    rows = [len(rows_on_rank(shape[0], mesh.size(-1), mesh.get_local_rank(mesh.ndim - 1)))] if shape else []
    pattern = empty_dtensor((shape[0], 0) if shape else (), device_mesh=mesh, placements=placements)
    return sharded_like(torch.empty((*rows, *shape[1:]), dtype=dtype, device="cpu"), pattern)


def split_like(param: Tensor, value: Any) -> Any:
    """A full tensor with the parameter's rows, as this rank's shard of it. Anything else as it is."""
    is_full = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if isinstance(param, DTensor) and is_full and value.shape[:1] == param.shape[:1]:
        return sharded_like(own_rows(value, param), param)
    return value


def split_weights(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` in the form that the sharded `model.load_state_dict` takes."""
    current = model.state_dict()

    def fitted(value: Any, key: str) -> Any:
        return split_like(current[key], value) if key in current else value

    return map_values(saved, fitted)


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Load state that was saved unsharded or in any number of shards."""
    params = {
        key: param
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False)
        for param, key in zip(group["params"], saved_group["params"], strict=False)
    }  # the optimizer itself reports groups that do not match

    def fitted(key: Any, name: str, value: Any) -> Any:
        # Counters are plain 0-dim tensors, which only their name tells from the state of a 0-dim weight.
        value = value if name in _COUNTERS else split_like(params[key], value)
        # Other optimizers keep the very tensors that they are given, which may be pages of a mapped file.
        return value.clone() if isinstance(value, Tensor) and not isinstance(optimizer, FP8Adam) else value

    state = {
        key: {name: fitted(key, name, value) for name, value in entries.items()} if key in params else entries
        for key, entries in saved["state"].items()
    }
    optimizer.load_state_dict({**saved, "state": state})


def move_state(optimizer: Optimizer, device: torch.device | str) -> None:
    for state in optimizer.state.values():
        for name, value in state.items():
            if isinstance(value, Tensor) and name not in _COUNTERS:
                # `value.to` would keep a DTensor on its mesh's device.
                state[name] = sharded_like(local(value).to(device), value)


class MaskedAssignment(TorchFunctionMode):
    """DTensor lacks `tensor[mask] = number`, with which Rprop steps. It has `masked_fill_`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__setitem__ and isinstance(args[1], DTensor) and args[1].dtype == torch.bool:
            func = Tensor.masked_fill_
        return func(*args, **kwargs or {})


@torch.no_grad()
def full_weights(weights: Mapping[str, Any], keeps: bool) -> dict[str, Any]:
    """All-gather one tensor at a time, keeping ties. A rank that `keeps` nothing gets an empty dictionary."""
    gathered: dict[int, Tensor | None] = {}
    for value in weights.values():
        if isinstance(value, Tensor) and id(value) not in gathered:
            full = value.full_tensor() if isinstance(value, DTensor) else value
            gathered[id(value)] = full.detach().to("cpu") if keeps else None
    return {key: gathered.get(id(value), value) for key, value in weights.items()} if keeps else {}
