"""Equivalents of the calls that torch 2.11 and transformers 5.17 lack, for measuring on a machine with those.

    PYTHONPATH=.:scripts/older_stack python train.py precision=fp8_lean

Python loads this file as it starts, in every subprocess too. It imports neither library, and changes nothing
in one that has the calls. The sum of `scaled_addmm` takes a pass over memory here that torch's own saves.
"""

import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


def _complete_functional(F: Any) -> None:
    if hasattr(F, "scaled_addmm"):
        return
    import torch

    eager_scaled_mm, tensorwise = F.scaled_mm, F.ScalingType.TensorWise.value

    def scaled_mm(
        a: Any, b: Any, scale_a: Any, recipe_a: Any, scale_b: Any, recipe_b: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # This release's Dynamo and Inductor know only the older of torch's two FP8 matmul operators.
        if torch.compiler.is_compiling() and not args and recipe_a.value == recipe_b.value == tensorwise:
            dtype = kwargs.pop("output_dtype", torch.bfloat16)
            return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype, **kwargs)
        return eager_scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, *args, **kwargs)

    def scaled_addmm(input: Any, *args: Any, **kwargs: Any) -> Any:
        return F.scaled_mm(*args, output_dtype=input.dtype, **kwargs).add_(input)

    def scaled_addmm_(input: Any, *args: Any, **kwargs: Any) -> Any:
        return input.add_(F.scaled_mm(*args, output_dtype=input.dtype, **kwargs))

    F.scaled_mm, F.scaled_addmm, F.scaled_addmm_ = scaled_mm, scaled_addmm, scaled_addmm_


def _complete_varlen(varlen: Any) -> None:
    ungrouped = varlen.varlen_attn

    def varlen_attn(
        query: Any, key: Any, value: Any, *args: Any, enable_gqa: bool = False, **kwargs: Any
    ) -> Any:
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        return ungrouped(query, key, value, *args, **kwargs)

    if "enable_gqa" not in inspect.signature(ungrouped).parameters:
        varlen.varlen_attn = varlen_attn


def _complete_models(modeling_utils: Any) -> None:
    def activation_checkpointing_enable(self: Any, *args: Any, **kwargs: Any) -> None:
        self.gradient_checkpointing_enable(*args, **kwargs)

    if not hasattr(modeling_utils.PreTrainedModel, "activation_checkpointing_enable"):
        modeling_utils.PreTrainedModel.activation_checkpointing_enable = activation_checkpointing_enable


_COMPLETIONS: dict[str, Callable[[Any], None]] = {
    "torch.nn.functional": _complete_functional,
    "torch.nn.attention.varlen": _complete_varlen,
    "transformers.modeling_utils": _complete_models,
}


class _CompleteOnImport:
    """Importing the libraries here would be too early: train.py first sets their environment variables."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _COMPLETIONS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_complete(module: Any) -> None:
                execute(module)
                _COMPLETIONS[name](module)

            spec.loader.exec_module = execute_and_complete
        return spec


sys.meta_path.insert(0, _CompleteOnImport())
# The benchmark starts subprocesses in another folder.
if _paths := os.environ.get("PYTHONPATH"):
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(p).resolve()) for p in _paths.split(os.pathsep))
