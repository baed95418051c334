"""A check before training: which layers does FP8 harm, on this model and these batches?"""

import copy
import glob
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fp8lightning.backends.conversion import Conversion, device_of, revert
from fp8lightning.backends.options import DType, Exclude, FastAccum, GradFormat, Options
from fp8lightning.layers.phase import in_phase
from fp8lightning.plugins.layer_errors import LayerError, LayerProbe

LossFunction = Callable[[Any, Any], Tensor]

# An ordinary layer is at about 4% and 8%.
OUTPUT_LIMIT, GRADIENT_LIMIT = 0.15, 0.4


@dataclass
class CheckResult:
    layers: list[LayerError]  # the worst first
    exclude: list[str]  # the patterns that were given, and one for each layer over a limit
    loss: float
    fp8_loss: float
    gradient_error: float  # of the whole model in FP8, over all parameters

    def table(self, rows: int = 10) -> str:
        shown = self.layers[:rows]
        width = max(len(name) for name in ["layer", *(layer.name for layer in shown)])
        lines = [
            f"Loss: {self.loss:.4f} in high precision, {self.fp8_loss:.4f} in FP8. "
            f"Error of the whole gradient: {self.gradient_error:.1%}.",
            f"The worst {len(shown)} of {len(self.layers)} FP8 layers, each on its own:",
            f"{'layer':<{width}}  {'output':>8}  {'gradient':>8}",
        ]
        lines += [f"{name:<{width}}  {output:>8.1%}  {gradient:>8.1%}" for name, output, gradient in shown]
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"{self.table()}\nexclude={self.exclude!r}"


def check_layers(
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFunction | None = None,
    *,
    max_batches: int = 4,
    output_limit: float = OUTPUT_LIMIT,
    gradient_limit: float = GRADIENT_LIMIT,
    backend: str = "native",
    scaling: Any = None,
    exclude: Exclude = (),
    keep_ends: bool = True,
    fast_accum: FastAccum = None,
    grad_format: GradFormat = None,
    weight_dtype: DType = None,
    compute_dtype: DType = "auto",
    fp8_eval: bool = False,
    cache_weights: bool = False,
    fuse: bool = True,
    recompute_mlp: bool = False,
    head_chunk: int = 4096,
    fp8_head_backward: bool = False,
) -> CheckResult:
    """Run a few batches in high precision and in FP8 on a copy of `model`, and rank its layers by error.

    `loss_fn(model, batch)` defaults to a LightningModule's `training_step`, or else `model(**batch).loss`.
    `backend` and what follows are the options of `convert`.
    Print the result to see the ranking and an `exclude` list.
    """
    conversion, device = Conversion(Options.among(locals())), device_of(model)
    batches = [
        move_data_to_device(batch, device) for _, batch in zip(range(max_batches), batches, strict=False)
    ]
    if not batches:
        raise ValueError("The check needs at least one batch: give it a loader that is not empty.")
    if device.type == "meta" or not any(param.requires_grad for param in model.parameters()):
        raise ValueError("The check needs a model with real weights, some of them trainable.")
    model = copy.deepcopy(model)
    conversion.apply(model, device)
    assert conversion.report is not None
    layers = {name: model.get_submodule(name) for name in conversion.report.fp8_layers}
    engines = {name: layer.fp8_engine for name, layer in layers.items()}
    loss_fn = loss_fn or _default_loss
    fp8_loss, fp8_gradients = _run(model, batches, loss_fn, conversion)

    revert(model)
    probes = [LayerProbe(name, layer, engines[name], conversion) for name, layer in layers.items()]
    loss, gradients = _run(model, batches, loss_fn, conversion)
    if not math.isfinite(loss):
        raise ValueError(f"The loss is {loss} in high precision too. Mend the model or the batches first.")

    def excess(layer: LayerError) -> float:
        return max(layer.output / output_limit, layer.gradient / gradient_limit)

    ranked = sorted((probe.error() for probe in probes if probe.has_run), key=excess, reverse=True)
    given = conversion.options.exclude
    if callable(given):
        given = [
            glob.escape(name)
            for name, why in conversion.report.high_precision_layers.items()
            if why == "excluded"
        ]
    patterns = [*given, *(glob.escape(layer.name) for layer in ranked if excess(layer) > 1)]
    return CheckResult(ranked, patterns, loss, fp8_loss, _relative_error(fp8_gradients, gradients))


def _run(
    model: nn.Module, batches: list[Any], loss_fn: LossFunction, conversion: Conversion
) -> tuple[float, dict[str, Tensor]]:
    """The mean loss and the summed gradients. Every call draws the same dropout masks."""
    model.zero_grad()
    total, device = 0.0, device_of(model)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for batch in batches:
            with in_phase("training"), conversion.forward_context():
                loss = loss_fn(model, batch)
            with in_phase("training"), conversion.backward_context():
                loss.backward()
            total += loss.item()
    return total / len(batches), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def _default_loss(model: Any, batch: Any) -> Tensor:
    output = None
    if isinstance(model, LightningModule):
        if model.automatic_optimization:
            model.log = lambda *args, **kwargs: None  # type: ignore[method-assign]  # the copy has no run
            wanted = len(inspect.signature(model.training_step).parameters)
            output = model.training_step(*(batch, 0)[:wanted])
    elif isinstance(batch, Mapping):
        output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            "The check cannot find this model's loss. Give it loss_fn=lambda model, batch: ..., "
            "or, for a Hugging Face model, batches with labels."
        )
    return loss


def _relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    error = math.hypot(
        *((grad.float() - actual.get(name, 0)).norm().item() for name, grad in expected.items())
    )
    return error / (math.hypot(*(grad.float().norm().item() for grad in expected.values())) or 1)
