"""Running PyTorch operators on large tensors without reading or writing them.

The operating system gives a page of memory only when it is first touched, so such tensors cost address space
alone. Operators on small tensors really run, so that step counts and flags keep their meaning.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fp8lightning.app.errors import UserError

SMALL = 1024  # entries
_ALLOCATORS = ("empty", "new_empty")
# Small operands may still be unwritten, and a CPU has few FP8 matmuls.
_NEVER_RUN = ("_assert_async", "_scaled_mm", "_scaled_addmm", "_scaled_grouped_mm")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Lists and tuples keep their type; all else is a leaf."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item) for item in value)
    return change(value)


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


class _Layout:
    """How to make one of an operator's outputs again: anew, or as a view of the input at `source`."""

    def __init__(self, output: Tensor, inputs: list[Tensor]) -> None:
        self.shape, self.stride, self.dtype = output.shape, output.stride(), output.dtype
        self.offset, storage = int(output.storage_offset()), output.untyped_storage()
        self.nbytes = storage.nbytes()
        self.source = next((i for i, given in enumerate(inputs) if given.untyped_storage() is storage), None)

    def make(self, inputs: list[Tensor], fill: int) -> Tensor:
        if self.source is not None:
            base = inputs[self.source]
            return base.as_strided(self.shape, self.stride, base.storage_offset() + self.offset)
        try:
            tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="cpu")
        except RuntimeError:  # larger than this machine's memory; a sparse file's pages need none reserved
            with NamedTemporaryFile() as file:
                mapped = torch.from_file(file.name, True, self.nbytes, dtype=torch.uint8, device="cpu")
            tensor = mapped.view(self.dtype).as_strided(self.shape, self.stride)
        return tensor.fill_(fill) if tensor.numel() <= SMALL else tensor


class Untouched:
    """Gives an operator's outputs their shapes and dtypes, but no values unless all is small."""

    def __init__(self) -> None:
        # By operator and signature: meta kernels are slow, and every block repeats the same calls.
        self._layouts: dict[Hashable, Any] = {}

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        name = op.overloadpacket.__name__
        if op.is_view or torch.Tag.inplace_view in op.tags or not op._schema.arguments:
            return op(*args, **kwargs)
        named = named_arguments(op, args, kwargs)
        size = math.prod(named["size"]) if isinstance(named.get("size"), list | tuple) else 0
        is_small = size <= SMALL and all(tensor.numel() <= SMALL for tensor in inputs)
        if name in ("_local_scalar_dense", "_unsafe_view") or (
            is_small and not name.startswith(_ALLOCATORS + _NEVER_RUN)
        ):
            return op(*args, **kwargs)
        if all(result.alias_info for result in op._schema.returns):
            return _written_arguments(op, named)

        call = op, _signature((args, tuple(kwargs.items())))
        if call not in self._layouts:
            self._layouts[call] = _layouts_of(op, args, kwargs)
        # Ones are finite, and safe to divide by. `any` usually asks whether something went wrong.
        fill = int(name != "any")
        return map_leaves(
            lambda x: x.make(inputs, fill) if isinstance(x, _Layout) else x, self._layouts[call]
        )


def _written_arguments(op: OpOverload, named: dict[str, Any]) -> Any:
    """What an in-place or `out=` operator returns."""
    written = [named.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    count = len(op._schema.returns)
    return None if count == 0 else written[0] if count == 1 else tuple(written[-count:])


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _layouts_of(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    args, kwargs = map_leaves(on_meta, args), {key: map_leaves(on_meta, x) for key, x in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    try:
        result = op(*args, **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(op.tags):
            raise
        raise UserError(
            f"Cannot plan this model: the result of its {op} depends on the data. "
            "Measure a few steps on a GPU instead."
        ) from error
    inputs = tensors_in((*args, *kwargs.values()))
    return map_leaves(lambda x: _Layout(x, inputs) if isinstance(x, Tensor) else x, result)
