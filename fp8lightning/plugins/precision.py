"""The Trainer's precision plugin."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from fp8lightning.distributed.norm import gradients_of
from fp8lightning.distributed.plain_checkpoint import NAMES_KEY, parameter_names
from fp8lightning.layers.gradient_sums import GradientSums
from fp8lightning.layers.phase import Phase, in_phase
from fp8lightning.layers.unread_logits import compute_unread_logits
from fp8lightning.optim.shards import local
from fp8lightning.plugins.precision_core import PrecisionCore


class FP8Precision(PrecisionCore, Precision):  # type: ignore[misc]
    """FP8 matmuls and FP8 Adam state for an unchanged LightningModule: `Trainer(plugins=[FP8Precision()])`.

    Args:
        backend: "native", "torchao" or "transformer_engine".
        scaling: the back end's scheme by name, or its own config object. The default is tensorwise.
        exclude: globs over module names, or a function of (name, module), for layers to leave as they are.
        keep_ends: keep layers that take raw inputs, and the last layers, in high precision.
        fast_accum: which matmuls accumulate fast: "forward" (the default), "all" or "none".
        grad_format: "e5m2" or "e4m3". The default is the scheme's own.
        fp8_optimizer: give a plain Adam or AdamW FP8 state.
        weight_dtype: cast the parameters, not the buffers, to "bf16", "fp16" or "fp32".
        compute_dtype: autocast to "bf16" or "fp16", or None. By default bf16 on a GPU, and off on a CPU.
        fp8_eval: run validation, testing and prediction in FP8 too.
        cache_weights: cast each weight once per optimizer step. It cannot see a write through `.data`.
        fuse: use the native back end's fused layers, or compile the torchao back end's blocks.
        recompute_mlp: in fused blocks, multiply out the MLP's first half again rather than keep it.
        head_chunk: how many tokens' logits exist at a time.
        fp8_head_backward: run a chunked head's two backward matmuls in FP8. Its loss stays exact.
        max_skipped_steps: stop once this many steps, among twice as many, have had non-finite gradients.
    """

    gradient_sums: GradientSums | None = None  # where matmuls may add gradients; a strategy may set its own
    _automatic = True
    _trained: Sequence[LightningModule] = ()
    _step_follows_clipping = False

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        if not isinstance(module, LightningModule) or module._trainer is None:
            raise TypeError(
                "FP8Precision is for a Trainer. In Fabric, use `Fabric(plugins=[FP8FabricPrecision()])`, "
                "which takes the same arguments."
            )
        self._automatic = module.automatic_optimization
        strategy = module.trainer.strategy
        self.gradient_sums = GradientSums() if type(strategy) is SingleDeviceStrategy else None
        self.guard.across_ranks = module.trainer.world_size > 1
        self._trained = [module]
        self._convert_only(module, strategy.root_device)
        return module

    def _convert_only(self, module: nn.Module, device: torch.device) -> None:
        """What earlier calls have found holds only for a model with the same linear layers."""
        known = self.conversion.selections.get(module)
        if self.conversion.selections and (
            known is None or known.candidates != self.conversion.prepare(module).candidates
        ):
            self.conversion.forget_models()
            self.layer_choice.restart()
        self._convert(module, device)

    @override
    def teardown(self) -> None:
        self.gradient_sums = None
        super().teardown()

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        for optimizer in optimizers:
            self.guard.adopt(optimizer)
        return model, optimizers, lr_schedulers

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for module in self._trained:
            checkpoint[NAMES_KEY] = parameter_names(module, module.trainer.optimizers)

    @override
    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        # Under manual optimization, a step may change weights in ways that we cannot see.
        with (
            self.guard.training_forward(*self._trained),
            self.layer_choice.watching(sees_loss=True),
            self._step_context("training", self._automatic),
        ):
            yield
        if not self._automatic:
            if self.layer_choice.is_watching:  # under sharding, another rank may still need our weights
                self._trained[0].trainer.strategy.barrier()
            self.layer_choice.settle(even_without_step=True)  # the module may step its optimizers past us

    @override
    @contextmanager
    def val_step_context(self) -> Iterator[None]:
        with self._step_context("evaluation", caching=False):  # averaged weights may have been swapped in
            yield

    test_step_context = predict_step_context = val_step_context

    @contextmanager
    def _step_context(self, phase: Phase, caching: bool) -> Iterator[None]:
        self.conversion.set_caching(caching)
        with in_phase(phase):
            with self.forward_context():
                yield
            compute_unread_logits()

    @override
    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(self.guard.scaled(tensor), module)

    @override
    def backward(self, *args: Any, **kwargs: Any) -> None:
        with (
            in_phase("training"),
            self.conversion.backward_context(),
            self.conversion.summing_into(self.gradient_sums),
        ):
            super().backward(*args, **kwargs)

    @override
    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def prepare_gradients() -> Any:
            loss = closure()
            self._before_step(model)
            self.guard.unscale(optimizer)
            self._after_closure(model, optimizer)
            return loss

        result = self.guard.step(optimizer, model, prepare_gradients, **kwargs)
        if self._automatic:
            self.layer_choice.settle()
        return result

    @override
    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self._step_follows_clipping = not is_overridden("configure_gradient_clipping", model, LightningModule)
        try:
            super()._clip_gradients(model, *args, **kwargs)
        finally:
            self._step_follows_clipping = False

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.guard.clip_by_norm(optimizer, clip_val, self._step_follows_clipping)

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.guard.measure_before_clipping(optimizer)
        for gradient in gradients_of(optimizer):
            local(gradient).clamp_(-clip_val, clip_val)
