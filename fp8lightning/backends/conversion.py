"""Converting a model in place. The Trainer's plugin, Fabric's and a bare loop all come through here."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from fp8lightning.backends.base import Backend
from fp8lightning.backends.options import DType, Exclude, FastAccum, GradFormat, Options
from fp8lightning.backends.registry import make_backend
from fp8lightning.backends.report import Report, announce
from fp8lightning.backends.selection import Findings, Selection, select
from fp8lightning.backends.tensor_parallel import refuse_tensor_parallel
from fp8lightning.layers.converted import Converted, is_active, take_out
from fp8lightning.layers.gradient_sums import GradientSums
from fp8lightning.layers.linear import FP8Linear
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.model_matrices import all_matrices


def convert(
    model: nn.Module,
    *,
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
) -> "Conversion":
    """Give `model` FP8 matmuls, in place, for a training loop of your own. Move it to its device first.

    `FP8Precision` describes the options.
    """
    conversion = Conversion(Options.among(locals()))
    conversion.apply(model, device_of(model))
    return conversion


def device_of(model: nn.Module) -> torch.device:
    return next((param.device for param in model.parameters()), torch.device("cpu"))


def revert(model: nn.Module) -> None:
    """Give a converted model its ordinary layers back. Its weights keep their dtype."""
    for module in model.modules():
        take_out(module)


class Conversion:
    """One set of options, and the models that it has been applied to."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.backend: Backend = make_backend(options)
        self.report: Report | None = None  # of the latest model
        self.findings = Findings()
        self.selections: dict[nn.Module, Selection] = {}  # of each model
        self._plans: dict[nn.Module, object] = {}
        self._device = torch.device("cpu")
        self.compute_dtype: torch.dtype | None = None
        self.has_fp16_gradients = False
        self._matrices: list[FP8Matrix] = []

    def prepare(self, model: nn.Module) -> Selection:
        """The part of `apply` that needs no device: choose the layers, and cast the weights."""
        refuse_tensor_parallel(model)
        selection = self._select(model)
        if self.options.weight_dtype is not None:
            _cast_weights(model, self.options.weight_dtype)
        return selection

    def apply(self, model: nn.Module, device: torch.device) -> None:
        """Convert `model`, which will run on `device`. If it is converted so already, nothing changes."""
        self.backend.check_device(device)
        selection = self.prepare(model)
        self._set_dtypes(model, device)
        self._device = device
        if self._convert(model, selection):
            announce(self.report)

    def apply_again(self) -> None:
        """Follow `findings`."""
        for model in self.selections:
            self._convert(model, self._select(model))

    def forget_models(self) -> None:
        self.selections, self._plans = {}, {}

    def _select(self, model: nn.Module) -> Selection:
        return select(model, self.options.exclude, self.options.keep_ends, self.findings)

    def _convert(self, model: nn.Module, selection: Selection) -> bool:
        """Returns whether anything changed."""
        backends = {m: m.fp8_origin.backend for m in model.modules() if is_active(m, FP8Linear)}  # type: ignore[union-attr]
        plan = selection.high_precision, selection.heads, self._device.type
        is_current = backends == dict.fromkeys(selection.chosen.values(), self.backend)
        is_current &= self._plans.get(model) == plan
        self.selections[model], self._plans[model] = selection, plan
        if is_current:
            return False

        revert(model)
        for name, layer in selection.chosen.items():
            self.backend.convert(layer, "lm_head" if layer in selection.heads else "linear", name)
        _leave_fast_paths(model)
        outcomes = self.backend.finish(model, self._device, selection)
        self._matrices = [matrix for each in self.selections for matrix in all_matrices(each)]

        where = "cuda" if self._device.type == "cuda" else "emulated on the CPU"
        summary = f"{self.backend.summary}; {where}; autocast: {self.compute_dtype or 'off'}"
        self.report = Report(
            self.options.backend, summary, list(selection.chosen), selection.high_precision, outcomes
        )
        return True

    def _set_dtypes(self, model: nn.Module, device: torch.device) -> None:
        dtypes = {param.dtype for param in model.parameters()}
        self.compute_dtype = self.options.compute_dtype
        if self.compute_dtype == "auto":
            # On a CPU, 16-bit matmuls are slow; but 16-bit weights need autocast to meet fp32 inputs.
            half = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)
            self.compute_dtype = torch.bfloat16 if device.type == "cuda" else half
        self.has_fp16_gradients = torch.float16 in (self.compute_dtype, *dtypes)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """For each forward pass: autocast, and whatever the back end needs."""
        device = "cuda" if self._device.type == "cuda" else "cpu"
        # Autocast's cache of weights would miss an optimizer step inside the context.
        autocast = torch.autocast(
            device, self.compute_dtype, self.compute_dtype is not None, cache_enabled=False
        )
        with autocast, self.backend.forward_context():
            yield

    def backward_context(self) -> AbstractContextManager[object]:
        """For each backward pass. Only delayed scaling needs it."""
        return self.backend.backward_context()

    def set_caching(self, on: bool) -> None:
        for matrix in self._matrices:
            matrix.set_caching(on and self.options.cache_weights)

    @contextmanager
    def summing_into(self, sums: GradientSums | None) -> Iterator[None]:
        """For a backward pass in which the matmuls may add the weights' gradients to `sums` themselves."""
        try:
            for matrix in self._matrices:
                matrix.gradient_sums = sums
            yield
        finally:
            for matrix in self._matrices:
                matrix.gradient_sums = None

    @contextmanager
    def cached_weights(self) -> Iterator[None]:
        """For the micro-batches of one optimizer step: cast each weight once. Leave it before the step."""
        self.set_caching(True)
        try:
            yield
        finally:
            self.set_caching(False)


def _cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Parameters only, as a buffer such as RoPE's frequencies must keep its precision."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            continue  # its kernels refuse 16-bit parameters beside fp32 running statistics
        for param in module.parameters(recurse=False):
            if param.is_floating_point() and param.dtype != dtype:
                if type(param) not in (nn.Parameter, nn.UninitializedParameter):
                    raise ValueError(
                        f"weight_dtype cannot change a {type(param).__name__} weight. Cast the model before "
                        "it is sharded, or let FP8FSDPStrategy shard it."
                    )
                param.grad = None
                param.data = param.data.to(dtype)


def _leave_fast_paths(model: nn.Module) -> None:
    """In eval mode, torch's encoder would multiply by its layers' weights itself, and not in FP8."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(part, Converted) for part in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0
