"""A causal model's output whose logits are computed when they are first read."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from fp8lightning.layers.phase import is_in_phase
from fp8lightning.layers.unread_logits import unread_outputs


class LazyLogitsOutput(CausalLMOutputWithPast):
    """Every way of reading the logits, by name, by key, by position or by iteration, gives a real tensor."""

    _compute: Callable[[], Tensor] | None = None

    def defer(self, compute: Callable[[], Tensor]) -> "LazyLogitsOutput":
        """Replace the logits that it was built with, which only hold their place among the keys."""
        del self.__dict__["logits"]
        self._compute = compute
        if is_in_phase():
            unread_outputs[id(self)] = self
        return self

    def resolve(self) -> None:
        if self._compute is not None and "logits" not in self.__dict__:  # else the user has set their own
            self["logits"] = self._compute()
        self._compute = None

    def __getattribute__(self, name: str) -> Any:
        if name in ("logits", "items", "values", "copy"):
            self.resolve()
        return super().__getattribute__(name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):
            key = list(self.keys())[key]
        return OrderedDict.__getitem__(self, key) if key == "loss" else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
