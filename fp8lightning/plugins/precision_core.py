"""What the Trainer's precision plugin and Fabric's have in common."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fp8lightning.backends.conversion import Conversion
from fp8lightning.backends.options import DType, Exclude, FastAccum, GradFormat, Options
from fp8lightning.backends.report import Report, abridged, announce
from fp8lightning.layers.model_matrices import layer_groups
from fp8lightning.layers.unread_logits import compute_unread_logits
from fp8lightning.plugins.layer_choice import LayerChoice
from fp8lightning.plugins.step_guard import StepGuard


class PrecisionCore:
    def __init__(
        self,
        backend: str = "native",
        *,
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
        fp8_optimizer: bool = True,
        max_skipped_steps: int = 50,
    ) -> None:
        self.conversion = Conversion(Options.among(locals()))
        self.guard = StepGuard(fp8_optimizer, max_skipped_steps)
        self.layer_choice = LayerChoice(self.conversion, self.guard)
        self._stepped = False

    @property
    def report(self) -> Report | None:
        """What was converted, once a model has been."""
        return self.conversion.report

    @property
    def skipped_steps(self) -> int:
        """How many steps had non-finite gradients or huge rows. Reading it waits for the device."""
        return self.guard.skipped_steps

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, before clipping."""
        return self.guard.grad_norm

    def __str__(self) -> str:
        # Lightning's refusals of a plugin, by its own FSDP strategies and by the Trainer, quote this text.
        return (
            f"{type(self).__name__} (a Trainer takes FP8Precision, and shards with strategy='fp8_fsdp'; "
            "Fabric takes FP8FabricPrecision, and shards with ModelParallelStrategy and `fully_shard`)"
        )

    def _convert(self, module: nn.Module, device: torch.device) -> None:
        self.conversion.apply(module, device)
        self.layer_choice.device = device
        self.guard.scales_loss = self.conversion.has_fp16_gradients
        # Lightning reads this name, as for the model summary's size and the hardware's peak FLOP/s.
        names = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", None: "32-true"}
        self.precision: Any = names[self.conversion.compute_dtype]

    def forward_context(self) -> AbstractContextManager[None]:
        return self.conversion.forward_context()

    def _before_step(self, model: nn.Module) -> None:
        compute_unread_logits()
        self.conversion.set_caching(False)
        if not self._stepped:
            self._stepped = True
            idle = [group.matrix.weight.name for group in layer_groups(model) if not group.has_run]
            if idle:
                announce(
                    f"fp8lightning: converted, but not called in the first step: {', '.join(abridged(idle))}"
                )

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() | {"layers": self.layer_choice.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)
        self.layer_choice.load_state_dict(state_dict.get("layers"))  # version 1 has none

    def teardown(self) -> None:
        self.conversion.set_caching(False)
        self.guard.forget_optimizers()
