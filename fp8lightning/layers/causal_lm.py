"""A causal model that has the code of Llama's, with its loss from the chunked head."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8lightning.layers.autograd import compute_dtype
from fp8lightning.layers.converted import Converted, has_hooks, is_active, plain_class
from fp8lightning.layers.forward_code import UNTESTED, code_of, code_of_function, unwrapped
from fp8lightning.layers.head import HeadLoss
from fp8lightning.layers.lazy_output import LazyLogitsOutput
from fp8lightning.layers.linear import matrix_of
from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.layers.phase import is_in_phase

# Digests of the forward's code. The second calls the cache `past_key_values`.
TESTED_CAUSAL_LMS = {"c17542c5f2bdd4a5", "8102b318da6da309"}

TESTED_LOSSES = {"1ba4a88cbf7743e3"}  # ForCausalLMLoss, with the `fixed_cross_entropy` that it calls


class FusedCausalLM(Converted):
    """Mixed into a `...ForCausalLM`. Calls without `labels` go to the model's own forward."""

    fp8_head_chunk: int  # tokens
    fp8_head_backward: FP8Matrix | None  # for the gradients of a head whose logits are in high precision
    model: Any
    lm_head: Any
    config: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_plain_class" in vars(cls):  # `generate` and PEFT read the signature of forward

            @functools.wraps(cls._plain_class.forward)
            def forward(self: FusedCausalLM, *args: Any, **kwargs: Any) -> Any:
                return FusedCausalLM.forward(self, *args, **kwargs)

            cls.forward = forward  # type: ignore[method-assign]

    def obstacle(self) -> str | None:
        """What keeps the model, as it is now, from using the chunked head."""
        if code_of(self).digest not in TESTED_CAUSAL_LMS:
            return UNTESTED
        if code_of_function(self.loss_function).digest not in TESTED_LOSSES:
            return "its loss function is not one that has been tested"
        head = self.lm_head
        if plain_class(head) is not nn.Linear or head.bias is not None or has_hooks(head):
            return "its head has hooks, a bias or an adapter"
        return None

    def fused_layers(self) -> list[nn.Module]:
        return [] if self.obstacle() else [self.lm_head]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        keep, as_dict = kwargs.get("logits_to_keep", 0), kwargs.get("return_dict")
        if (
            torch.compiler.is_compiling()  # the compiler fuses the loss, and cannot trace a lazy output
            or not is_active(self)
            or kwargs.get("labels") is None
            or self.obstacle() is not None
            or len(args) > 5  # the inputs of the inner model
            or not (isinstance(keep, int) and keep == 0)
            or not (self.config.return_dict if as_dict is None else as_dict)
            or kwargs["labels"].numel() == 0
        ):
            return super().forward(*args, **kwargs)
        labels = kwargs.pop("labels")
        kwargs.pop("logits_to_keep", None)
        named = dict(zip(_argument_names(plain_class(self)), args, strict=False)) if args else {}
        outputs = self.model(**named, **kwargs | {"return_dict": True})
        hidden = outputs.last_hidden_state
        loss = self._loss(hidden, labels, **kwargs)
        others = {key: outputs[key] for key in outputs if key in LazyLogitsOutput.__dataclass_fields__}
        return LazyLogitsOutput(loss=loss, logits=loss, **others).defer(self._logits_later(hidden))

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
        rows, labels = hidden.flatten(0, -2), shift_labels.flatten().to(hidden.device)
        if len(rows) != len(labels):
            raise ValueError(f"There are {len(labels)} labels for {len(rows)} tokens; give one for each.")
        weight, ignored = self.lm_head.weight, labels == ignore_index
        torch._assert_async(
            (ignored | (labels == labels.clamp(0, len(weight) - 1))).all(),
            f"A label is out of bounds: each must be a token below {len(weight)}, or {ignore_index}.",
        )
        matrix, backward = (
            (matrix_of(self.lm_head), self.fp8_head_backward) if self.runs_fp8() else (None, None)
        )
        total = HeadLoss.apply(
            rows, weight, labels.masked_fill(ignored, -1),
            matrix or backward, matrix is not None,
            self.fp8_head_chunk, compute_dtype(hidden), torch.is_grad_enabled(),
        )  # fmt: skip
        if num_items_in_batch is not None:
            return total / num_items_in_batch
        count = len(labels) - ignored.sum()
        # With no target at all the loss is NaN and its gradients are zero, as in cross_entropy.
        return total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0)

    def _logits_later(self, hidden: Tensor) -> Callable[[], Tensor]:
        head, device = self.lm_head, hidden.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        training, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        # A plugin computes the logits before the optimizer steps. In a bare loop the weight may change first,
        # and neither a fused optimizer nor a write through `.data` shows in its version, but a column does.
        column = None if is_in_phase() else head.weight.detach()[:, 0].clone()

        def version() -> tuple[int, int]:
            return id(head.weight), 0 if head.weight.is_inference() else head.weight._version

        def compute() -> Tensor:
            if version() != version_then or not (column is None or _has_same_bits(head.weight[:, 0], column)):
                raise RuntimeError(
                    "These logits were first read after the head's weights had changed, so they can no "
                    "longer be computed. Read `output.logits` before the optimizer step, or pass fuse=False."
                )
            with torch.inference_mode(inference), torch.set_grad_enabled(training), autocast:
                return head(hidden)

        version_then = version()
        return compute


def _has_same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.detach().to(b), b, rtol=0, atol=0, equal_nan=True)


def _argument_names(cls: type[nn.Module]) -> list[str]:
    return list(inspect.signature(unwrapped(cls.forward)).parameters)[1:]
