"""The back ends by name. Each is imported when it is chosen."""

from pkgutil import resolve_name
from typing import Any

from fp8lightning.backends.options import Options, check_choice

BACKENDS = {
    "native": "fp8lightning.backends.native:NativeBackend",
    "torchao": "fp8lightning.backends.torchao:TorchaoBackend",
    "transformer_engine": "fp8lightning.backends.transformer_engine:TransformerEngineBackend",
}


def make_backend(options: Options) -> Any:
    check_choice("backend", options.backend, BACKENDS)
    return resolve_name(BACKENDS[options.backend])(options)
