"""The Hugging Face models that have fused layers. To add one that is built like Llama, add a line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fp8lightning.layers.mixin import plain_class


@dataclass(frozen=True)
class Family:
    prefix: str  # of its class names, as in LlamaDecoderLayer
    sliding_window: Callable[[Any], int | None] | None = None  # the window that an attention module passes on
    head_norms: bool = False  # queries and keys are normalized head by head


def _window_of_model(attention: Any) -> int | None:
    return attention.config.sliding_window


def _window_of_layer(attention: Any) -> int | None:
    return attention.sliding_window


_FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", sliding_window=_window_of_model),
    "qwen2": Family("Qwen2", sliding_window=_window_of_layer),
    "qwen3": Family("Qwen3", sliding_window=_window_of_layer, head_norms=True),
}
_BY_MODULE = {f"transformers.models.{key}.modeling_{key}": family for key, family in _FAMILIES.items()}


def family_of(module: nn.Module, role: str) -> Family | None:
    """The family whose own class for `role`, such as "MLP", the module has. A subclass does not count."""
    cls = plain_class(module)
    family = _BY_MODULE.get(cls.__module__)
    return family if family is not None and cls.__name__ == family.prefix + role else None
