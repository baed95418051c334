"""0.1.0 and 0.2.0 pickled each converted module as a call of `_new_module`, under this file's name."""

from pkgutil import resolve_name

_new_module = resolve_name("fp8lightning.backends.old_pickles:open_old_module")
