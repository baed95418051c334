"""ZeRO stages 1 to 3 on FSDP2: which weights are unsharded, and when.

FSDP2 shards, all-gathers and frees the weights. Stages 1 and 2 keep them unsharded from their first use
until the optimizer step; stage 3 frees each block after each use. `sharded_gradients` reduces the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache, wraps
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from fp8lightning.backends.blocks import BlockNames, find_blocks
from fp8lightning.distributed.all_gather import WeightAllGather, WeightScales
from fp8lightning.distributed.collective_order import CollectiveOrder, Task
from fp8lightning.distributed.fp8_gather_choice import GatherChoice
from fp8lightning.distributed.materialize import materialize
from fp8lightning.distributed.units import Scalars, Unit, make_equal, start
from fp8lightning.layers.model_matrices import all_matrices


def shard_mesh(device: torch.device, replicas: int) -> DeviceMesh:
    """Neighbouring ranks, which usually share a node, shard together."""
    return _mesh(dist.group.WORLD, device.type, replicas)


@lru_cache(maxsize=1)
def _mesh(world: dist.ProcessGroup, device_type: str, replicas: int) -> DeviceMesh:
    shape = {"replicate": replicas} if replicas > 1 else {}
    shape["shard"] = world.size() // replicas
    return init_device_mesh(device_type, tuple(shape.values()), mesh_dim_names=tuple(shape))


def sharding_of(model: nn.Module) -> "Sharding | None":
    """A model stays sharded from one Trainer call, or one Trainer, to the next."""
    return vars(model).get("_fp8_sharding")


class Sharding:
    """Shards `model` in place. `units[0]` is the root: all that is in no block."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        mesh: DeviceMesh,
        *,
        blocks: BlockNames | None,
        static_graph: bool,
        timeout: timedelta | None = None,
        restoring: bool = False,
    ) -> None:
        self.model, self.device, self.mesh = model, device, mesh
        self.shard_group = mesh.get_group("shard")
        self.replicas = mesh.size() // self.shard_group.size()

        modules = find_blocks(model, blocks)
        for module in (*modules, model):  # one at a time, so that the device holds only one in full
            materialize(model, module, device, restoring)
            module.to(device)
            make_equal(module)
            if module is not model:
                module.register_forward_hook(_without_views)  # before FSDP2's own
            scalars = {param for param in module.parameters() if param.ndim == 0}
            fully_shard(module, mesh=self.mesh, reshard_after_forward=False, ignored_params=scalars)
        self.units = [Unit(module) for module in (model, *modules)]
        self.scalars = Scalars(model, self.mesh)
        start(model)
        self.scalars.reshard()
        model.register_forward_pre_hook(self._unshard_scalars)

        self.order = CollectiveOrder(len(self.units) + 1, static_graph, timeout)
        self._scales = WeightScales(self.shard_group)
        self._choice = GatherChoice(model, enabled=False)
        self._all_gathers = [
            WeightAllGather(unit, index, self.shard_group, self._scales, self.order)
            for index, unit in enumerate(self.units)
        ]
        for unit, gather in zip(self.units, self._all_gathers, strict=True):
            cast(FSDPModule, unit.module).set_custom_all_gather(gather)  # type: ignore[arg-type]
        for task in (Task.FORWARD_ALL_GATHER, Task.BACKWARD_ALL_GATHER):
            self.order.helpers[task] = self._help_all_gather
        self._trainable = {shard: shard.requires_grad for unit in self.parts for shard in unit.shards}
        self._measured = False
        self.stage = 3
        self.evaluating = False  # layers then run in high precision, and need their weights so
        vars(model)["_fp8_sharding"] = self

    @property
    def parts(self) -> list[Unit | Scalars]:
        return [*self.units, self.scalars]

    def configure(self, stage: int, fp8_gather: bool) -> None:
        """Set what may differ from one run on this model to the next."""
        self.stage, self.evaluating = stage, False
        self.reshard()
        for unit in self.units:
            module = cast(FSDPModule, unit.module)
            frees = stage == 3 and unit is not self.units[0]
            module.set_reshard_after_forward(frees, recurse=False)
            module.set_reshard_after_backward(frees, recurse=False)
        self._choice = GatherChoice(self.model, fp8_gather and self.shard_group.size() > 1)
        for matrix in all_matrices(self.model):
            matrix.may_cache = stage < 3

    def refresh(self) -> None:
        """Before a step method, on all ranks. The first after `reshard` takes the weights' scales."""
        self.sync_trainable()
        if not self._measured:
            self.reshard()  # a forward pass outside the steps may have all-gathered
            self.order.settle()
            self._scales.measure([] if self.evaluating else self._choice.agreed(self.order))
            self._measured = True
            self._mark_ready()
        self.scalars.unshard()

    def watch(self, loss: Tensor) -> None:
        """Before a backward pass: learn which weights are read by more than their FP8 matmuls."""
        self._choice.watch(loss, (pair for unit in self.units for pair in unit.pairs()))

    def reshard(self) -> None:
        """Drop every unsharded weight, and the scales: the shards are about to be read or changed."""
        self.sync_trainable()
        for part in self.parts:
            part.reshard()
        self._scales.clear()
        self._scales.ready = None
        self._measured = False

    def run(self, step: Callable[[], Any]) -> Any:
        """Run code that uses the model in place of its forward."""
        self.refresh()
        self.units[0].enter()
        return self.units[0].leave(step())

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The same for a block of code, after which the model is sharded again."""
        self.reshard()
        before, self.evaluating = self.evaluating, True
        self.refresh()
        self.evaluating = before
        self.units[0].enter()
        yield
        self.units[0].leave(None)
        self.order.settle()
        self.reshard()

    def unshard_root(self) -> None:
        """Continue a step method after `reshard`."""
        self.refresh()
        self.units[0].unshard()

    def sync_trainable(self) -> None:
        """Freezing reaches a shard through the optimizer, or a full weight through the module. Match them."""
        for part in self.parts:
            for shard, full in part.pairs():
                was = self._trainable[shard]
                if shard.requires_grad != was or full.requires_grad != was:
                    self._trainable[shard] = shard.requires_grad = full.requires_grad = not was

    def sync_trainable_after(self, method_name: str) -> None:
        """For a method of the model that freezes or unfreezes shards in the middle of a step."""
        method = getattr(self.model, method_name)

        @wraps(method)
        def synced(*args: Any, **kwargs: Any) -> None:
            self.sync_trainable()
            method(*args, **kwargs)
            self.sync_trainable()

        setattr(self.model, method_name, synced)

    def _mark_ready(self) -> None:
        if self.device.type == "cuda":
            self._scales.ready = torch.cuda.current_stream(self.device).record_event()

    def _unshard_scalars(self, *_: Any) -> None:
        self.scalars.unshard()

    def _help_all_gather(self, index: int) -> None:
        self._all_gathers[index].run()


@torch.compiler.disable
def _without_views(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP2 all-gathers for backward in a hook on a block's output, which editing a view would drop."""

    def own(value: Any) -> Any:
        is_view = isinstance(value, Tensor) and value.requires_grad and value._base is not None
        return value.clone() if is_view else value

    return tuple(map(own, output)) if type(output) is tuple else own(output)
