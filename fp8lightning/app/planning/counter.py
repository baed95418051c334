"""The dispatch mode that stands in for a GPU. It counts operators and kernels, and computes nothing large."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fp8lightning.app.planning.memory import Memory
from fp8lightning.app.planning.ranks import run_collective
from fp8lightning.app.planning.replacing import replacing
from fp8lightning.app.planning.untouched import Untouched, tensors_in
from fp8lightning.app.planning.work import Work
from fp8lightning.ops.dispatch import dry_run


class OperatorCounter(TorchDispatchMode):
    """Enter it through `counting`."""

    def __init__(self) -> None:
        super().__init__()
        self.work, self.memory, self._untouched = Work(), Memory(), Untouched()

    def take_work(self) -> Work:
        """All since the last call."""
        work, self.work = self.work, Work()
        return work

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local shards
        if op.namespace == "c10d":
            return run_collective(op, args, kwargs, self.work)
        inputs = tensors_in((*args, *kwargs.values()))
        if op.namespace == "profiler" or _has_no_data(inputs, kwargs.get("device")):
            return op(*args, **kwargs)
        result = self._untouched.run(op, args, kwargs, inputs)
        outputs = tensors_in([result])
        self.memory.track(outputs)
        if not op.is_view:
            self.work.operator(op.overloadpacket.__name__, args, inputs, outputs)
        return result


def _has_no_data(inputs: list[Tensor], device: torch.device | None) -> bool:
    """A model on the meta device, or the fake tensors with which DTensor works out a result's shape."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        return True
    return any(tensor.is_meta for tensor in inputs) if device is None else device.type == "meta"


@contextmanager
def counting() -> Iterator[OperatorCounter]:
    counter = OperatorCounter()

    def on_launch(kernel: str, moved_bytes: int) -> None:
        counter.work.launch(f"triton {kernel}", moved_bytes)

    with dry_run(on_launch), _fused_as_on_a_gpu(), counter.memory.following_resizes(), counter:
        yield counter


@contextmanager
def _fused_as_on_a_gpu() -> Iterator[None]:
    """With dropout, or values narrower than the keys, a CPU's attention would store every score."""
    attention, dropout = F.scaled_dot_product_attention, F.dropout

    def fused_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        size = value.shape[-1]
        if size >= key.shape[-1]:
            return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
        padded = F.pad(value, (0, key.shape[-1] - size))
        return attention(query, key, padded, attn_mask, 0.0, *args, **kwargs)[..., :size]

    def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if training and 0 < p < 1 and not inplace:
            return torch.native_dropout(input, p, True)[0]
        return dropout(input, p, training, inplace)

    with (
        replacing(F, "scaled_dot_product_attention", fused_attention),
        replacing(F, "dropout", fused_dropout),
    ):
        yield
