"""The FP8 weight matrices of a model, for code that shards or caches them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fp8lightning.layers.linear import FP8Linear, NativeLinear
from fp8lightning.layers.matmuls import Matmuls


@dataclass
class FP8Matrix:
    """Linear layers whose weights are multiplied as one matrix, and so share one scale."""

    modules: tuple[Any, ...]
    joined: Matmuls

    @property
    def weights(self) -> list[Tensor]:
        return [module.weight for module in self.modules]

    @property
    def matmuls(self) -> list[Matmuls]:
        """Its own, and those that its layers use whenever a fused block hands them a call."""
        return [self.joined, *(module.fp8 for module in self.modules if module.fp8 is not self.joined)]

    @property
    def has_run(self) -> bool:
        """Whether it has been multiplied in FP8 yet. Some models read a weight without calling its layer."""
        return any(matmuls.weight.used for matmuls in self.matmuls)

    @property
    def cache(self) -> bool:
        """Whether its cast may be kept from one micro-batch to the next."""
        return self.joined.may_cache

    @cache.setter
    def cache(self, allowed: bool) -> None:
        for matmuls in self.matmuls:
            matmuls.may_cache = allowed


def fp8_matrices(model: nn.Module) -> list[FP8Matrix]:
    """The native back end's matrices in `model`, as it would multiply them now."""
    matrices, joined = [], set()
    module: Any
    for module in model.modules():  # a block comes before its layers
        if hasattr(type(module), "joined_layers") and module.obstacle() is None:
            for matmuls, layers in module.joined_layers():
                matrices.append(FP8Matrix(layers, matmuls))
                joined.update(layers)
        elif isinstance(module, FP8Linear) and isinstance(module.fp8, NativeLinear) and module not in joined:
            matrices.append(FP8Matrix((module,), module.fp8))
    return matrices
