"""Giving values to a model that was built on the meta device, one part at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fp8lightning.backends.blocks import find_blocks

Slot = tuple[dict[str, Tensor | None], str]  # a module's `_parameters` or `_buffers`, and a key in it


def materialize_unsharded(model: nn.Module, device: torch.device, restoring: bool = False) -> None:
    """Block by block, as when sharding, so that one seed gives the same weights under every strategy."""
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        for part in (*find_blocks(model), model):
            materialize(model, part, device, restoring)


@torch.no_grad()
def materialize(model: nn.Module, part: nn.Module, device: torch.device, restoring: bool = False) -> None:
    """Create and initialize whatever `part` of `model` has on the meta device, keeping ties.

    Each module's initializer runs, children first, and then those of the modules above `part`. All see
    every other tensor as a meta tensor, so none touches what is already filled. With `restoring`, a
    checkpoint is about to supply what an initializer does not.
    """
    fresh = {
        t: _blank(t, device) for store, key in _slots(part) if (t := store[key]) is not None and t.is_meta
    }
    if not fresh:
        return
    for store, key in _slots(part):
        store[key] = fresh.get(store[key], store[key])  # type: ignore[arg-type]
    versions = {tensor: tensor._version for tensor in fresh.values()}
    with _showing_only(model, set(versions)), device:
        _initialize(model, set(versions), None)
    supplied = set(model.state_dict(keep_vars=True).values()) if restoring else set()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor in versions and tensor not in supplied and _is_blank(tensor, versions[tensor]):
            raise ValueError(
                f"{name} is on the meta device and nothing initializes it. Give its module a "
                "`reset_parameters()` method that fills it in place, or create it on a real device."
            )


def _slots(module: nn.Module) -> list[Slot]:
    stores = [store for inner in module.modules() for store in (inner._parameters, inner._buffers)]
    return [(store, key) for store in stores for key in store]  # type: ignore[misc]


def _alike(model: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, model.requires_grad) if isinstance(model, nn.Parameter) else values


def _blank(meta: Tensor, device: torch.device) -> Tensor:
    return _alike(meta, torch.full_like(meta, torch.nan if meta.is_floating_point() else 0, device=device))


def _is_blank(tensor: Tensor, version: int) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor._version == version and not tensor.any()


@contextmanager
def _showing_only(model: nn.Module, shown: set[Tensor]) -> Iterator[None]:
    hidden = [
        (store, key, t) for store, key in _slots(model) if (t := store[key]) is not None and t not in shown
    ]
    for store, key, tensor in hidden:
        store[key] = _alike(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    try:
        yield
    finally:
        for store, key, tensor in hidden:
            store[key] = tensor


def _initialize(module: nn.Module, fresh: set[Tensor], inherited: Callable[[nn.Module], None] | None) -> None:
    if not any(store[key] in fresh for store, key in _slots(module)):
        return
    # A Hugging Face model initializes all the modules inside it through `_init_weights(module)`.
    inherited = getattr(module, "_init_weights", inherited)
    for child in module.children():
        _initialize(child, fresh, inherited)
    own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    for initializer in (own, inherited and partial(inherited, module)):
        if initializer:
            initializer()
