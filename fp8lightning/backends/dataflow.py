"""Following data through a real forward pass, to find the linear layers that come first and last.

It only watches: nothing runs twice, and no value changes.
"""

import weakref
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Operators that apply a weight to data, by a word in their names.
_WEIGHTED = ("mm", "mv", "convolution", "rnn", "lstm", "gru", "embedding", "trilinear")
_LOOKUPS = ("index", "index_select", "gather")
_JOINS = ("cat", "stack", "copy_", "slice_scatter")
_BLANKS = ("zeros", "ones", "full", "scalar_tensor")


class _Kind(IntEnum):
    """A result has the highest kind among its operands."""

    BLANK = 0  # a fill, a bias, or memory that a kernel of its own will write
    WEIGHT = 1
    RAW = 2  # data that no weight has been applied to
    LEARNED = 3


class _Source(NamedTuple):
    """What a tensor was computed from."""

    kind: _Kind
    has_raw_parts: bool = False  # beside learned ones
    calls: frozenset[int] = frozenset()  # of the nearest linear layers before it


class Dataflow(TorchDispatchMode):
    """While it is entered, tell it of each call of a layer with `enter_layer` and `leave_layer`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # By storage, so that a write through a view reaches its base.
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()
        self._layers: list[nn.Module] = []  # of each call
        self._read: set[int] = set()  # calls whose output has reached another weight
        self._reduced: set[int] = set()  # calls whose output has reached a scalar, such as the loss

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run eagerly

    def enter_layer(self, x: Tensor) -> bool:
        """Returns whether the layer's input holds raw data."""
        source = self._source(x)
        self._read |= source.calls
        return source.kind == _Kind.RAW or source.has_raw_parts

    def leave_layer(self, layer: nn.Module, output: Tensor) -> None:
        self._mark(output, _Source(_Kind.LEARNED, calls=frozenset([len(self._layers)])))
        self._layers.append(layer)

    def leave_block(self, output: Tensor) -> None:
        """The same for a fused block, whose kernels cannot be followed."""
        self._mark(output, _Source(_Kind.LEARNED, calls=self._source(output).calls))

    def unread_layers(self) -> dict[nn.Module, bool]:
        """Those with an output that no other weight has met, and whether it was seen to reach a scalar."""
        unread: dict[nn.Module, bool] = {}
        for call, layer in enumerate(self._layers):
            if call not in self._read:
                unread[layer] = unread.get(layer, False) or call in self._reduced
        return unread

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **kwargs or {})
        if is_in_backward():  # as under manual optimization
            return result
        name = op.__name__.partition(".")[0]
        source = self._combine(name, [self._source(x) for x in _tensors((args, kwargs))])
        for output in _tensors(result):
            self._mark(output, source)
            if is_followed(output) and output.ndim == 0:
                self._reduced |= source.calls
        return result

    def _combine(self, name: str, operands: list[_Source]) -> _Source:
        if name.removeprefix("new_").startswith(_BLANKS) or (name.startswith("empty") and not operands):
            return _Source(_Kind.BLANK)
        if not operands or name.startswith(("rand", "normal", "uniform")):  # a grid, or a generator's noise
            return _Source(_Kind.RAW)
        kinds = [operand.kind for operand in operands]
        calls = frozenset().union(*(operand.calls for operand in operands)) - self._read
        is_weighted = _Kind.WEIGHT in kinds and any(word in name for word in _WEIGHTED)
        if is_weighted or (name in _LOOKUPS and kinds[0] == _Kind.WEIGHT and max(kinds) > _Kind.WEIGHT):
            self._read |= calls
            return _Source(_Kind.LEARNED)
        if name in _LOOKUPS:  # whatever chose the rows, they are the table's
            return operands[0]._replace(calls=calls)
        # A mask or a skip connection does not make learned values raw again; values set beside them do.
        joins_raw = name in _JOINS and _Kind.RAW in kinds and _Kind.LEARNED in kinds
        return _Source(max(kinds), joins_raw or any(each.has_raw_parts for each in operands), calls)

    def _source(self, tensor: Tensor) -> _Source:
        if isinstance(tensor, nn.Parameter):
            return _Source(_Kind.WEIGHT if not is_lazy(tensor) and tensor.ndim > 1 else _Kind.BLANK)
        if not is_followed(tensor) or tensor.numel() == 0:
            return _Source(_Kind.BLANK)
        # One that is not known was there before the pass, as a batch or a buffer is.
        return self._sources.get(tensor.untyped_storage(), _Source(_Kind.RAW))

    def _mark(self, tensor: Tensor, source: _Source) -> None:
        if is_followed(tensor):
            self._sources[tensor.untyped_storage()] = source


def is_followed(tensor: Tensor) -> bool:
    """Whether it has one storage by which to know it."""
    if is_lazy(tensor) or tensor.is_nested:
        return False
    return tensor.layout == torch.strided and torch._C._has_storage(tensor)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
