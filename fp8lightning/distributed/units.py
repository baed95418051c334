"""What FSDP2 keeps for one block. All use of its private attributes is in this file."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate


class Unit:
    """Parameters that are all-gathered together.

    Each exists twice: the shard, which the optimizer steps, and the unsharded parameter, which autograd
    differentiates. The module holds one or the other.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._state = module._get_fsdp_state()  # type: ignore[operator]
        self._group = self._state._fsdp_param_group
        self._params = self._group.fsdp_params if self._group else []

    @property
    def shards(self) -> list[Tensor]:
        """In the order that FSDP2 packs them."""
        return [param.sharded_param for param in self._params]

    def padded_shards(self) -> list[Tensor]:
        """Flat, and as long on every rank."""
        return [param._sharded_param_data for param in self._params]

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """(shard, unsharded parameter), once the unit has been all-gathered."""
        return [(p.sharded_param, p._unsharded_param) for p in self._params if hasattr(p, "_unsharded_param")]

    def enter(self) -> None:
        """Do what FSDP2 does before the module's forward, for code that runs in its place."""
        self._state._pre_forward(self.module, (), {})

    def leave(self, output: Any) -> Any:
        self.enter()  # if the code called the module, FSDP2 took that for the end, and would now free it
        return self._state._post_forward(self.module, (), output)

    def unshard(self) -> None:
        if self._group:
            self._group.unshard()
            self._group.wait_for_unshard()

    def reshard(self) -> None:
        if self._group:
            self._group._to_sharded()  # its `reshard` does nothing while the unit is in its forward pass


class Scalars:
    """The 0-dim parameters, which FSDP2 refuses. Every rank keeps them unsharded.

    The optimizer gets each as a DTensor over the same memory, since foreach kernels take no mix of kinds.
    """

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        slots = [(m, name, p) for m in model.modules() for name, p in m._parameters.items() if p is not None]
        self._slots = [(module, name, param) for module, name, param in slots if param.ndim == 0]
        self._shards: dict[Tensor, nn.Parameter] = {}
        for _, _, full in self._slots:
            shard = DTensor.from_local(full.detach(), mesh, [Replicate()] * mesh.ndim)
            self._shards.setdefault(full, nn.Parameter(shard, full.requires_grad))

    @property
    def shards(self) -> list[Tensor]:
        return list(self._shards.values())

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(shard, full) for full, shard in self._shards.items()]

    def unshard(self) -> None:
        for module, name, full in self._slots:
            module._parameters[name] = full

    def reshard(self) -> None:
        for module, name, full in self._slots:
            module._parameters[name] = self._shards[full]


def start(root: nn.Module) -> None:
    """Finish FSDP2's set-up now, rather than in the first forward pass.

    It wants the trainable parameters of a unit in one dtype, for a reduction that is never run here. So
    it is shown none.
    """
    trainable = [param for param in root.parameters() if param.requires_grad]
    for param in trainable:
        param.requires_grad_(False)
    root._get_fsdp_state()._lazy_init()  # type: ignore[operator]
    for param in trainable:
        param.requires_grad_(True)


@torch.no_grad()
def make_equal(module: nn.Module) -> None:
    """Give what is not yet sharded rank 0's values. FSDP2 would shard each rank's own."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not isinstance(tensor, DTensor):
            tensor.data = tensor.data.contiguous()
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)
