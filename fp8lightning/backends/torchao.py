"""The torchao back end: its float8 matmul, compiled block by block on a GPU."""

import dataclasses
import logging
import warnings
from functools import partial

import torch
from torch import Tensor, nn

from fp8lightning.backends.base import Backend, multiply_padded
from fp8lightning.backends.blocks import find_blocks
from fp8lightning.backends.options import Options, check_choice
from fp8lightning.backends.selection import Selection
from fp8lightning.layers.converted import is_active
from fp8lightning.layers.linear import FP8Linear, stores_transposed
from fp8lightning.layers.observed_casts import ObservedCasts, Scales
from fp8lightning.ops.fp8 import E4M3, E5M2
from fp8lightning.ops.quantizer import Quantizer, ScaleGuesses

# On import, torchao warns about extensions and helpers that float8 training does not use.
_disabled_before = logging.root.manager.disable
logging.disable(logging.WARNING)
try:
    with warnings.catch_warnings(action="ignore"):
        from torchao.float8 import Float8GemmConfig, Float8LinearConfig, ScalingType
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
        from torchao.float8.float8_scaling_utils import get_maybe_axiswise_dim
        from torchao.float8.float8_utils import tensor_to_scale
finally:
    logging.disable(_disabled_before)

_SCHEMES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]


class TorchaoEngine:
    def __init__(
        self, name: str, config: Float8LinearConfig, transposed: bool, guesses: ScaleGuesses
    ) -> None:
        self.transposed = transposed
        # torchao's own layer turns a config into what its matmul takes. A CPU can only emulate.
        configs = config, dataclasses.replace(config, emulate=True)
        self.on_gpu, self.on_cpu = (
            (Float8Linear(1, 1, config=c, device="meta").linear_mm_config, c) for c in configs
        )
        self.casts = {
            "input": config.cast_config_input,
            "weight": config.cast_config_weight,
            "gradient": config.cast_config_grad_output,
        }
        dtypes = {
            role: cast.target_dtype
            for role, cast in self.casts.items()
            if cast.scaling_type is not ScalingType.DISABLED
        }
        self.observed = ObservedCasts(name, dtypes, self._scales, guesses)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        settings = self.on_cpu if x.is_cpu else self.on_gpu
        weight = weight.t() if self.transposed else weight
        x = x.to(dtype)
        output = multiply_padded(partial(_multiply, settings), x, weight, 1 if x.is_cpu else 16)
        output = self.observed(output, x, weight)
        # Without a bias, a copy: torchao returns a view that no later layer could change in place.
        return output.clone() if bias is None else output + bias.to(output.dtype)

    def _scales(self, quantizer: Quantizer, matrix: Tensor) -> Scales:
        granularity, (_, config) = self.casts[quantizer.role].scaling_granularity, self.on_gpu
        dim = get_maybe_axiswise_dim(-1, granularity)
        scale = tensor_to_scale(
            matrix, quantizer.dtype, False, None, granularity, dim, config.round_scales_to_power_of_2
        )
        return Scales(scale.view(-1, 1), (len(matrix) if dim is None else 1, matrix.shape[1]))


def _multiply(settings: tuple[object, object], x: Tensor, weight: Tensor) -> Tensor:
    return matmul_with_hp_or_float8_args.apply(x, weight.t(), *settings)


class TorchaoBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.refuse_native_options()
        config = scheme = options.scaling or "tensorwise"
        if isinstance(config, Float8LinearConfig):
            scheme = "your own"
        else:
            check_choice("scaling for backend='torchao':", scheme, [*_SCHEMES, Float8LinearConfig])
            config = Float8LinearConfig.from_recipe_name(scheme)
        if config.enable_fsdp_float8_all_gather:
            raise ValueError(
                "enable_fsdp_float8_all_gather would replace the model's parameters. Leave it off, or use "
                "backend='native', whose weights FP8FSDPStrategy all-gathers as FP8."
            )
        self.config = _with_options(config, options)
        self.resolved_options |= {"scaling": self.config, "fast_accum": None, "grad_format": None}
        fast = [name for name, gemm in _gemms(self.config).items() if gemm.use_fast_accum]
        self.summary = f"{scheme} scaling, fast accumulation: {', '.join(fast) or 'none'}"

    def engine(self, name: str, layer: nn.Module) -> TorchaoEngine:
        return TorchaoEngine(name, self.config, stores_transposed(layer), self.guesses)

    def finish(self, model: nn.Module, device: torch.device, selection: Selection) -> dict[str, str]:
        return compile_blocks(model) if device.type == "cuda" and self.options.fuse else {}


def compile_blocks(model: nn.Module) -> dict[str, str]:
    """Compile each block that holds FP8 layers, and each FP8 layer outside one. Eager casts are slow."""
    blocks = [b for b in find_blocks(model) if any(is_active(m, FP8Linear) for m in b.modules())]
    covered = {module for block in blocks for module in block.modules()}
    compiled = {}
    for name, module in model.named_modules():
        if module in blocks or (is_active(module, FP8Linear) and module not in covered):
            if module._compiled_call_impl is None:
                module.compile()
            compiled[name] = "compiled"
    return compiled


def _gemms(config: Float8LinearConfig) -> dict[str, Float8GemmConfig]:
    return {name: getattr(config, f"gemm_config_{name}") for name in ("output", "grad_input", "grad_weight")}


def _with_options(config: Float8LinearConfig, options: Options) -> Float8LinearConfig:
    changes: dict[str, object] = {}
    if options.fast_accum is not None:
        for name in _gemms(config):
            fast = options.fast_accum == "all" or (options.fast_accum, name) == ("forward", "output")
            changes[f"gemm_config_{name}"] = Float8GemmConfig(use_fast_accum=fast)
    if options.grad_format is not None:
        dtype = E4M3 if options.grad_format == "e4m3" else E5M2
        if dtype == E5M2 and config.cast_config_grad_output.scaling_granularity.value == "axiswise":
            raise ValueError(
                "Rowwise scaling has E4M3 gradients. Leave grad_format out, or scale tensorwise."
            )
        for name in ("cast_config_grad_output", "cast_config_grad_output_for_grad_weight"):
            changes[name] = dataclasses.replace(getattr(config, name), target_dtype=dtype)
    return dataclasses.replace(config, **changes)
