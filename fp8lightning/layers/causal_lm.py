"""A Llama-like Hugging Face causal model whose loss comes from the chunked head."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from fp8lightning.layers.head import HeadLoss
from fp8lightning.layers.lazy_output import LazyLogitsOutput
from fp8lightning.layers.linear import FP8Linear, NativeLinear
from fp8lightning.layers.matmuls import compute_dtype
from fp8lightning.layers.mixin import Mixin, is_watched, plain_class


class FusedCausalLM(Mixin):
    """Mixed into a `...ForCausalLM`. Calls without `labels` go to the model's own forward."""

    fp8: int | None  # tokens in a chunk
    model: Any
    lm_head: Any
    config: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_mixed_from" in vars(cls):  # `generate` and PEFT read the signature of forward

            @functools.wraps(cls._mixed_from[1].forward)
            def forward(self: FusedCausalLM, *args: Any, **kwargs: Any) -> Any:
                return FusedCausalLM.forward(self, *args, **kwargs)

            cls.forward = forward  # type: ignore[method-assign]

    def obstacle(self) -> str | None:
        """What keeps the model, as it is now, from using the chunked head."""
        head = self.lm_head
        if self.fp8 is None:
            return "fusing is off"
        if self.loss_function is not ForCausalLMLoss:
            return "it has its own loss function"
        if plain_class(head) is not nn.Linear or head.bias is not None or is_watched(head):
            return "its head has hooks, a bias or an adapter"
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        keep, as_dict = kwargs.get("logits_to_keep", 0), kwargs.get("return_dict")
        if (
            torch.compiler.is_compiling()  # the compiler fuses the loss, and cannot trace a lazy output
            or kwargs.get("labels") is None
            or len(args) > 5  # only the first five mean the same to the inner model
            or not (isinstance(keep, int) and keep == 0)
            or not (self.config.return_dict if as_dict is None else as_dict)
            or self.obstacle() is not None
            or kwargs["labels"].numel() == 0
        ):
            return super().forward(*args, **kwargs)
        labels = kwargs.pop("labels")
        kwargs.pop("logits_to_keep", None)
        outputs = dict(self.model(*args, **kwargs | {"return_dict": True}))
        hidden = outputs.pop("last_hidden_state")
        loss = self._loss(hidden, labels, **kwargs)
        return LazyLogitsOutput(loss=loss, logits=loss, **outputs).defer(self._logits_later(hidden))

    def _loss(
        self,
        hidden: Tensor,
        labels: Tensor,
        shift_labels: Tensor | None = None,
        ignore_index: int = -100,
        num_items_in_batch: Tensor | int | None = None,
        **_: Any,
    ) -> Tensor:
        """The loss of transformers' `ForCausalLMLoss`."""
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        rows, targets = hidden.flatten(0, -2), shift_labels.flatten().to(hidden.device)
        if len(rows) != len(targets):
            raise ValueError(f"There are {len(targets)} labels for {len(rows)} tokens; give one for each.")
        head, dtype = self.lm_head, compute_dtype(hidden)
        matmuls = head.fp8 if isinstance(head, FP8Linear) and isinstance(head.fp8, NativeLinear) else None
        total = HeadLoss.apply(
            rows, head.weight, targets, ignore_index, matmuls, self.fp8, dtype, torch.is_grad_enabled()
        )
        if num_items_in_batch is not None:
            return total / num_items_in_batch
        count = (targets != ignore_index).sum()
        # With no target at all the loss is NaN and its gradients are zero, as in cross_entropy.
        return total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0)

    def _logits_later(self, hidden: Tensor) -> Callable[[], Tensor]:
        head, device = self.lm_head, hidden.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        training, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def version() -> tuple[int, int]:
            return id(head.weight), 0 if head.weight.is_inference() else head.weight._version

        def compute() -> Tensor:
            if version() != version_then:
                raise RuntimeError(
                    "These logits were first read after the head's weights had changed, so they can no "
                    "longer be computed. Read `output.logits` before the optimizer step, or pass fuse=False."
                )
            with torch.inference_mode(inference), torch.set_grad_enabled(training), autocast:
                return head(hidden)

        version_then = version()
        return compute
