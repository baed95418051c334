"""Changing a module's behaviour in place.

The module stays the same object, so its parameters, hooks, mode, ties and state_dict keys all stay too.
"""

import functools
from typing import Any, ClassVar

from torch import nn
from torch.nn.modules import module as every_module


class Mixin(nn.Module):
    """Behaviour that `mix_in` adds to a module of any class. It is active while `fp8` is not None."""

    fp8: Any
    _mixed_from: ClassVar[tuple[type["Mixin"], type[nn.Module]]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_module, self._mixed_from, self.__getstate__()

    @classmethod
    def name_for(cls, base: type[nn.Module]) -> str:
        """Transformers looks models and blocks up by class name, and writes it into saved configs."""
        return base.__name__


@functools.cache
def _mixed_class(mixin: Any, base: Any) -> type[Mixin]:
    attributes = {"_mixed_from": (mixin, base), "__module__": base.__module__, "__doc__": base.__doc__}
    return type(mixin.name_for(base), (mixin, base), attributes)


def _new_module(mixin: Any, base: Any) -> Mixin:
    return object.__new__(_mixed_class(mixin, base))


def mix_in(module: nn.Module, mixin: type[Mixin], state: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _mixed_class(mixin, type(module))  # type: ignore[arg-type]
    module.fp8 = state


def take_out(module: nn.Module) -> None:
    """Undo `mix_in`. If a class was derived from ours since, as FSDP does, ours stays but does nothing."""
    if "_mixed_from" in vars(type(module)):
        module.__class__ = plain_class(module)
        del module.fp8
    elif isinstance(module, Mixin):
        module.fp8 = None


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before `mix_in`."""
    return module._mixed_from[1] if isinstance(module, Mixin) else type(module)


def is_active(module: nn.Module, mixin: type[Mixin]) -> bool:
    return isinstance(module, mixin) and module.fp8 is not None


def is_watched(module: nn.Module, harmless_hook: str = "") -> bool:
    """Whether skipping the call to `module` would skip someone's code: a hook or a replaced forward."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(getattr(hook, "__name__", None) != harmless_hook for hook in module._forward_hooks.values())
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
