"""The Transformer Engine back end."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fp8lightning.backends.base import Backend, multiply_padded
from fp8lightning.backends.options import Options, check_choice
from fp8lightning.backends.te_scales import dtypes_of, scales_of
from fp8lightning.layers.linear import stores_transposed
from fp8lightning.layers.observed_casts import ObservedCasts, Scales
from fp8lightning.ops.quantizer import Quantizer, ScaleGuesses

try:
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes
except (ImportError, OSError, RuntimeError) as error:  # the last two: it lacks its CUDA libraries
    raise ImportError(
        "backend='transformer_engine' needs Transformer Engine and its CUDA libraries. Install the extra "
        "from the checkout (pip install --no-build-isolation '.[transformer-engine]'), or choose "
        "backend='native' or 'torchao'."
    ) from error

_SCHEMES = {
    "current": recipes.Float8CurrentScaling,
    "tensorwise": recipes.Float8CurrentScaling,
    "delayed": recipes.DelayedScaling,
    "block": recipes.Float8BlockScaling,
    "mxfp8": recipes.MXFP8BlockScaling,
}


class _Passes:
    """The forward and backward passes now under way. Transformer Engine's own state is global too."""

    recipes: ClassVar[list[Any]] = []  # of each open context, the innermost last
    backward_ran = False


class LentLinear:
    """Lends a layer's weight to a `te.Linear` for each call.

    That module is no part of the model, so ties, frozen weights and state_dict keys stay as they are.
    """

    def __init__(self, name: str, recipe: Any, transposed: bool, guesses: ScaleGuesses) -> None:
        self.recipe, self.transposed = recipe, transposed
        self._linear: nn.Module | None = None
        self.observed: ObservedCasts | None = None
        if isinstance(recipe, tuple(_SCHEMES.values())):
            self.observed = ObservedCasts(name, dtypes_of(recipe), self._scales, guesses)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if self.recipe.delayed() and torch.is_grad_enabled() and not _Passes.recipes:
            raise RuntimeError(
                "Delayed scaling must know where a pass begins and ends. Run the forward pass inside "
                "`conversion.forward_context()` and the backward pass inside `conversion.backward_context()`."
            )
        weight = weight.t().contiguous() if self.transposed else weight
        x = x.to(dtype)
        output = multiply_padded(self._multiply, x, weight, 32)  # MXFP8's block
        if self.observed:
            output = self.observed(output, x, weight)
        return output if bias is None else output + bias.to(output.dtype)

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if self._linear is None:
            self._linear = te.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        # Never a second context inside a pass. Leaving it would make the next layer the pass's first one
        # again, and under delayed scaling the backward pass of each first layer updates every amax.
        in_pass = bool(_Passes.recipes) and _Passes.recipes[-1] is self.recipe
        with nullcontext() if in_pass else _fp8_context(self.recipe):
            return torch.func.functional_call(self._linear, {"weight": weight}, (x,))

    def _scales(self, quantizer: Quantizer, matrix: Tensor) -> Scales:
        return scales_of(self.recipe, self._linear, quantizer, matrix)


def _fp8_context(recipe: Any) -> AbstractContextManager[object]:
    # Every rank holds data of its own in all our strategies, so amaxes are reduced over all of them.
    group = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
    return te.autocast(enabled=True, recipe=recipe, amax_reduction_group=group)


class TransformerEngineBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.refuse_native_options()
        scheme = options.scaling or "current"
        if isinstance(scheme, recipes.Recipe):
            self.recipe, scheme = copy.copy(scheme), "your own"
        else:
            check_choice("scaling for backend='transformer_engine':", scheme, [*_SCHEMES, recipes.Recipe])
            self.recipe = _SCHEMES[scheme]()
        if options.grad_format is not None:
            self.recipe.fp8_format = (
                recipes.Format.E4M3 if options.grad_format == "e4m3" else recipes.Format.HYBRID
            )
        if options.fast_accum is not None:
            if self.recipe.float8_block_scaling() and options.fast_accum != "none":
                raise ValueError(
                    "Block scaling has no fast accumulation. Leave fast_accum out, or use 'none'."
                )
            # te.Linear reads these from any recipe that has them, declared or not.
            self.recipe.fp8_gemm_fprop = recipes.MMParams(use_split_accumulator=options.fast_accum == "none")
            backward = recipes.MMParams(use_split_accumulator=options.fast_accum != "all")
            self.recipe.fp8_gemm_dgrad = self.recipe.fp8_gemm_wgrad = backward
        self.resolved_options |= {"scaling": self.recipe, "fast_accum": None, "grad_format": None}
        self.summary = f"{scheme} scaling ({self.recipe})"

    def check_device(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise RuntimeError("Transformer Engine needs a GPU. On a CPU use backend='native' or 'torchao'.")
        super().check_device(device)
        available, reason = te.is_fp8_available(return_reason=True)
        if self.recipe.mxfp8():
            available, reason = te.is_mxfp8_available(return_reason=True)
        elif self.recipe.float8_block_scaling():
            available, reason = te.is_fp8_block_scaling_available(return_reason=True)
        if not available:
            raise RuntimeError(f"{reason} Choose scaling='current' or 'delayed', or another back end.")

    def engine(self, name: str, layer: nn.Module) -> LentLinear:
        return LentLinear(name, self.recipe, stores_transposed(layer), self.guesses)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Delayed scaling updates its scales on leaving the outermost context with gradients enabled.

        We let it do so only after a backward pass, so that recomputation finds the forward's scales.
        """
        context = _fp8_context(self.recipe)
        context.__enter__()
        _Passes.recipes.append(self.recipe)
        try:
            yield
        finally:
            _Passes.recipes.pop()
            with torch.set_grad_enabled(_Passes.backward_ran):
                context.__exit__(None, None, None)
            _Passes.backward_ran &= bool(_Passes.recipes)

    @contextmanager
    def backward_context(self) -> Iterator[None]:
        with self.forward_context():
            yield
            _Passes.backward_ran = True
