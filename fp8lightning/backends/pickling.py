"""The stored form of a converted module: its plain class, its plain state, and a dict of settings.

    {"version": 1, "kind": "linear", "name": "net.2", "options": {"backend": "native", ...}}

`kind` is one that `Backend.convert` takes, and `options` are the back end's `resolved_options`.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8lightning.backends.options import Options
from fp8lightning.backends.registry import make_backend
from fp8lightning.formats import check_version
from fp8lightning.layers.converted import Origin

VERSION = 1
# The modules of one conversion share one dict of options, and so do their copies. A back end holds its dict.
_backend_of_options: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def origin_of(kind: str, name: str, options: dict[str, Any], backend: object) -> Origin:
    settings = {"version": VERSION, "kind": kind, "name": name, "options": options}
    return Origin(restore_module, settings, backend, options.get("fp8_eval", False))


def restore_module(plain_class: type[nn.Module], settings: dict[str, Any]) -> nn.Module:
    """What pickle and `copy.deepcopy` call for a converted module. It is converted once it has its state."""
    check_version("This pickled FP8 module", settings["version"], VERSION)
    return AwaitingState.of(plain_class, lambda _: settings)


restore_module.__module__ = "fp8lightning"  # the one name of ours that a pickle holds


class AwaitingState(nn.Module):
    """A module that pickle has made but not yet filled."""

    @classmethod
    def of(
        cls, plain_class: type[nn.Module], settings_from: Callable[[dict[str, Any]], dict[str, Any] | None]
    ) -> nn.Module:
        """`settings_from` takes the state, and may take entries out of it."""
        module = cls.__new__(cls)
        vars(module)["awaiting"] = plain_class, settings_from
        return module

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain_class, settings_from = vars(self).pop("awaiting")
        settings = settings_from(state)
        object.__setattr__(self, "__class__", plain_class)
        self.__setstate__(state)
        if settings is not None:
            _backend_for(settings["options"]).convert(self, settings["kind"], settings["name"])


def _backend_for(options: dict[str, Any]) -> Any:
    backend = _backend_of_options.get(id(options))
    if backend is None:
        backend = _backend_of_options[id(options)] = make_backend(Options(**options))
        backend.resolved_options = options
    return backend
