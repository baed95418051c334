"""The FP8 matrices of a model with the layers whose weights they multiply, for code that shards or caches."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fp8lightning.layers.block import FusedBlock
from fp8lightning.layers.converted import Converted, is_active
from fp8lightning.layers.linear import FP8Linear, matrix_of
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.ops.quantizer import Quantizer


@dataclass
class LayerGroup:
    """Linear layers whose weights are multiplied as one matrix, and so share one scale."""

    layers: tuple[Any, ...]
    matrix: FP8Matrix

    @property
    def weights(self) -> list[Tensor]:
        return [layer.weight for layer in self.layers]

    @property
    def has_run(self) -> bool:
        """Whether it has been multiplied in FP8 yet. Some models read a weight without calling its layer."""
        # The layers use their own matrices whenever a fused block hands them a call.
        return any(matrix and matrix.weight.used for matrix in (self.matrix, *map(matrix_of, self.layers)))


def layer_groups(model: nn.Module) -> list[LayerGroup]:
    """The native back end's FP8 layers in `model`, as it would multiply them now."""
    groups = []
    joined: set[nn.Module] = set()
    for module in model.modules():  # a block comes before its layers
        if isinstance(module, FusedBlock) and is_active(module):
            for matrix, layers in module.joined_layers():
                groups.append(LayerGroup(layers, matrix))
                joined.update(layers)
        elif (own := matrix_of(module)) and module not in joined:
            groups.append(LayerGroup((module,), own))
    return groups


def all_matrices(model: nn.Module) -> list[FP8Matrix]:
    """Those that are not in use now too."""
    converted = [module for module in model.modules() if isinstance(module, Converted)]
    held = [value for module in converted for value in (matrix_of(module), *vars(module).values())]
    return [value for value in held if isinstance(value, FP8Matrix)]


def layers_by_quantizer(model: nn.Module) -> dict[Quantizer, tuple[nn.Module, ...]]:
    """The linear layers that each cast serves, on any back end."""
    holders: list[tuple[object, tuple[nn.Module, ...]]] = []
    module: Any
    for module in filter(is_active, model.modules()):
        if isinstance(module, FusedBlock):
            holders += module.joined_layers()
        elif isinstance(module, FP8Linear):
            holders.append((matrix_of(module) or getattr(module.fp8_engine, "observed", None), (module,)))
        elif head := vars(module).get("fp8_head_backward"):
            holders.append((head, (module.lm_head,)))
    return {each: layers for holder, layers in holders for each in getattr(holder, "all_quantizers", ())}
