"""Changing a module's behaviour in place, by mixing a class into its own.

The module stays the same object, so its parameters, hooks, mode, ties and state_dict keys all stay too.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import nn
from torch.nn.modules import module as every_module

from fp8lightning.layers.phase import is_training


class Origin(NamedTuple):
    """How to convert a copy: `restore(plain_class, settings)` returns an empty converted module."""

    restore: Callable[[type[nn.Module], dict[str, Any]], nn.Module]
    settings: dict[str, Any]
    backend: object  # kept alive, so that the modules of one copy share it
    fp8_eval: bool


class Converted(nn.Module):
    """Behaviour that `mix_in` adds to a module of any class. Its attributes' names begin with `fp8_`."""

    fp8_origin: Origin | None  # None once reverted, if the class could not be taken out
    _plain_class: ClassVar[type[nn.Module]]
    _mixed_forward: ClassVar[Callable[..., Any]]  # a class that is derived later may override it

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {key: value for key, value in self.__getstate__().items() if not _is_ours(type(self), key)}
        if self.fp8_origin is None:
            return object.__new__, (self._plain_class,), state
        return self.fp8_origin.restore, (self._plain_class, self.fp8_origin.settings), state

    def runs_fp8(self) -> bool:
        """Whether this call is ours, and not the plain class's."""
        return self.fp8_origin is not None and (self.fp8_origin.fp8_eval or is_training(self.training))

    def fused_layers(self) -> list[nn.Module]:
        """The linear layers inside it that it multiplies itself, as it is now, without calling them."""
        return []

    @classmethod
    def name_for(cls, base: type[nn.Module]) -> str:
        """Transformers looks models and blocks up by class name, and writes it into saved configs."""
        return base.__name__


@functools.cache
def _mixed_class(mixin: Any, base: Any) -> type[Converted]:
    attributes = {"_plain_class": base, "__module__": base.__module__, "__doc__": base.__doc__}
    mixed: Any = type(mixin.name_for(base), (mixin, base), attributes)
    mixed._mixed_forward = mixed.forward
    return mixed


def _is_ours(cls: Any, attribute: str) -> bool:
    mixins = (each for each in cls.__mro__ if issubclass(each, Converted))
    return attribute.startswith("fp8_") and any(attribute in each.__annotations__ for each in mixins)


def mix_in(module: nn.Module, mixin: type[Converted], origin: Origin, **attributes: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _mixed_class(mixin, type(module))  # type: ignore[arg-type]
    vars(module).update(attributes, fp8_origin=origin)


def take_out(module: nn.Module) -> None:
    """Undo `mix_in`. If a class was derived from ours since, as FSDP does, ours stays but does nothing."""
    if isinstance(module, Converted):
        for key in [key for key in vars(module) if _is_ours(type(module), key)]:
            del vars(module)[key]
        if "_plain_class" in vars(type(module)):
            module.__class__ = plain_class(module)  # type: ignore[assignment]
        else:
            module.fp8_origin = None


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The module's class before `mix_in`."""
    return module._plain_class if isinstance(module, Converted) else type(module)


def is_active(module: object, mixin: type[Converted] = Converted) -> bool:
    return isinstance(module, mixin) and module.fp8_origin is not None


def has_hooks(*modules: nn.Module, harmless: str = "") -> bool:
    """Whether skipping the calls to `modules` would skip someone's code: a hook or a replaced forward."""
    for module in modules:
        if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
        if "forward" in module.__dict__:
            return True
        if isinstance(module, Converted) and type(module).forward is not type(module)._mixed_forward:
            return True
        hooks = module._forward_hooks
        if hooks and any(getattr(hook, "__name__", None) != harmless for hook in hooks.values()):
            return True
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
