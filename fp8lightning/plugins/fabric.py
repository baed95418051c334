"""Fabric's precision plugin."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, override

import torch
import torch.distributed as dist
from lightning.fabric.plugins.precision import Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from fp8lightning.backends.conversion import device_of
from fp8lightning.backends.tensor_parallel import refuse_tensor_parallel
from fp8lightning.layers.phase import in_phase
from fp8lightning.optim.adam import VERSION_KEY, FP8Adam
from fp8lightning.optim.decoding import is_fp8_state
from fp8lightning.optim.state import state_layout
from fp8lightning.plugins.precision_core import PrecisionCore


class FP8FabricPrecision(PrecisionCore, Precision):  # type: ignore[misc]
    """`FP8Precision` for Fabric, with the same arguments: `Fabric(plugins=[FP8FabricPrecision()])`."""

    _in_forward = _sees_forward = False

    @cached_property
    def _models(self) -> nn.ModuleList:
        return nn.ModuleList()

    @property
    def _named_models(self) -> nn.Module:
        """Layers' names start with their model's number only if there are several."""
        return self._models[0] if len(self._models) == 1 else self._models

    @cached_property
    def _unplaced(self) -> list[nn.Module]:
        """Models that were set up before Fabric moved them to their GPU."""
        return []

    @cached_property
    def _unchecked(self) -> list[nn.Module]:
        """Models that have not run. Fabric parallelizes a model after it has shown it to the plugin."""
        return []

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        self._models.append(module)
        self._unchecked.append(module)
        self.guard.across_ranks = dist.is_initialized()
        if torch.cuda.is_available() and device_of(module).type != "cuda":
            # Fabric moves the model after this call, and does not say where to.
            self.conversion.prepare(module)
            self._unplaced.append(module)
        else:
            self._convert(module, device_of(module))
        return module

    @override
    @contextmanager
    def forward_context(self) -> Iterator[None]:
        while self._unchecked:
            refuse_tensor_parallel(self._unchecked[-1])
            self._unchecked.pop()
        while self._unplaced:
            module = self._unplaced.pop()
            self._convert(module, device_of(module))
        with ExitStack() as stack:
            starts_training = torch.is_grad_enabled() and not self._in_forward  # models may call each other
            if starts_training:
                self.layer_choice.settle()
            if torch.is_grad_enabled() or any(model.training for model in self._models):
                stack.enter_context(self.guard.training_forward(self._named_models))
            if starts_training:
                stack.enter_context(self.layer_choice.watching(sees_loss=False))
                stack.enter_context(in_phase("training"))
                stack.callback(setattr, self, "_in_forward", False)
                self._in_forward = self._sees_forward = True
            with super().forward_context():
                yield

    @override
    def backward(self, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        with in_phase("training"), self.conversion.backward_context():
            super().backward(self.guard.scaled(tensor), *args, **kwargs)

    @override
    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self.guard.measure_before_clipping(optimizer)

    @override
    def optimizer_step(self, optimizer: Any, closure: Any = None, **kwargs: Any) -> Any:
        if not self.guard.has_adopted(optimizer):  # Fabric shows a plugin no optimizer before its first step
            _restore_state_dtypes(optimizer)
            self.guard.adopt(optimizer)
            if not isinstance(optimizer, FP8Adam) and is_fp8_state(loaded := optimizer.state_dict()):
                optimizer.load_state_dict(loaded)  # once adopted, it decodes what it loads

        def prepare_gradients() -> Any:
            loss = None if closure is None else closure()
            self._before_step(self._models)
            return loss

        result = self.guard.step(optimizer, self._named_models, prepare_gradients, **kwargs)
        if not self._sees_forward:  # the loop calls the model's parts or methods, past Fabric
            self.layer_choice.settle()
        return result


def _restore_state_dtypes(optimizer: Optimizer) -> None:
    """A plain Adam that has loaded FP8 state has cast it to the weights' dtype. float32 loses nothing."""
    if isinstance(optimizer, FP8Adam):
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if VERSION_KEY in group and (state := optimizer.state.get(param)):
                if param.dtype != torch.float32:
                    raise ValueError(
                        f"torch's {type(optimizer).__name__} has rounded the FP8 state that it loaded to "
                        f"{param.dtype}. Build fp8lightning's FP8AdamW or FP8Adam, and load it again. To "
                        "leave FP8, load what `fp8lightning.leave_fp8(checkpoint, output)` writes."
                    )
                for key, (_, dtype) in state_layout(param, group["amsgrad"]).items():
                    state[key] = state[key].to(dtype)
