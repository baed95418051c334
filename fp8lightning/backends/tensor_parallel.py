"""Refusing a tensor-parallel model. Its weights are DTensors in the forward pass, unlike FSDP2's."""

from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from fp8lightning.backends.report import abridged


def refuse_tensor_parallel(model: nn.Module) -> None:
    if names := list(_tensor_parallel_parameters(model)):
        raise ValueError(
            f"fp8lightning does not support tensor parallelism, which splits {', '.join(abridged(names))}. "
            "Shard the model with `fully_shard` in place of `parallelize_module`, under "
            "ModelParallelStrategy(tensor_parallel_size=1), or give a Trainer strategy='fp8_fsdp'."
        )


def _tensor_parallel_parameters(model: nn.Module) -> Iterator[str]:
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    under_fsdp = {param for unit in units for param in unit.parameters()}
    for name, param in model.named_parameters():
        # FSDP2 shards over its mesh's last dimension. Tensor parallelism adds another after that.
        if isinstance(param, DTensor) and (
            param not in under_fsdp or not all(place.is_replicate() for place in param.placements[:-1])
        ):
            yield name
