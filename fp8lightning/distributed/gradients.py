"""The path of a gradient from autograd to the optimizer, on one device.

Between backward passes a parameter's `.grad` is the truth, so `zero_grad` and clipping work as ever.
`begin` takes it back into the accumulator, hooks add to it there, and `publish` makes it `.grad` again.
DDP and FSDP2 extend this class with a reduction, and see no gradient of a dtype that they would refuse.
"""

from collections.abc import Callable, Iterable
from typing import override

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.streams import SideStream
from fp8lightning.layers.gradient_sums import GradientSums
from fp8lightning.optim.shards import local, sharded_like


class Gradients(GradientSums):
    """Accumulates the gradients of `params`. It leaves alone those that `.grad` can hold as they are."""

    def __init__(self, params: Iterable[Tensor], totals: Accumulator) -> None:
        super().__init__()
        self.totals = totals
        self.params = [param for param in params if self._manages(param)]
        self._side = SideStream(totals.device)
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._published = False

    @torch.no_grad()
    def begin(self, sync: bool) -> None:
        """Before a backward pass. `sync` is false for one whose gradients need not be reduced yet."""
        self.reclaim()
        for param in self.params:
            self._watch(param, self._take)

    def end(self) -> None:
        """After a backward pass."""
        self._side.join()

    def sums(self) -> list[Tensor]:
        """The running sums as they are stored: on the host, under offload."""
        return [total.values for total in self.totals.values()]

    def flush(self) -> None:
        """Before an optimizer step: finish any reduction that was put off."""

    @torch.no_grad()
    def publish(self) -> None:
        """Make each sum its parameter's `.grad`."""
        self._side.join()
        while self.totals:  # one at a time: reading a sum may copy it
            param, total = self.totals.popitem()
            set_grad(param, sharded_like(total.read(self.totals.device), param))
            self._published = True

    @torch.no_grad()
    def hand_over(self, params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """Give up the offloaded sums of `params`, for an optimizer that reads them from the host."""
        self._side.join()
        if self.totals.device.type == "cuda":
            torch.cuda.current_stream(self.totals.device).synchronize()  # the host is about to read them
        host = torch.device("cpu")
        return {p: sharded_like(self.totals.pop(p).read(host), p) for p in params if p in self.totals}

    @torch.no_grad()
    def reclaim(self) -> None:
        """Take back what `publish` gave and `zero_grad` has left."""
        if not self._published:
            return
        self._published = False
        for param in self.params:
            if param.grad is not None:
                self.totals.add(param, local(param.grad))
            set_grad(param, None)

    def discard(self) -> None:
        """Drop what `publish` gave."""
        if self._published:
            self._published = False
            for param in self.params:
                set_grad(param, None)

    def close(self) -> None:
        """Leave the parameters as they were found."""
        self._side.join()
        self.discard()
        self.totals.clear()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    # On one device, a matmul adds to these sums itself.

    @override
    def dtype_for(self, weight: Tensor) -> torch.dtype | None:
        if weight not in self._hooks:
            return super().dtype_for(weight) if self.totals.is_plain_for(weight) else None
        return (
            self.totals.dtype
            if self.totals.stores_directly and self.is_unobserved(weight, own_hooks=1)
            else None
        )

    @override
    def get(self, weight: Tensor) -> Tensor | None:
        if weight not in self._hooks:
            return super().get(weight)
        return self.totals[weight].values if weight in self.totals else None

    @override
    def start(self, weight: Tensor, gradient: Tensor) -> None:
        if weight in self._hooks:
            self.totals.add(weight, gradient)
        else:
            super().start(weight, gradient)

    def _manages(self, param: Tensor) -> bool:
        return param.is_floating_point() and not self.totals.is_plain_for(param)

    def _watch(self, param: Tensor, hook: Callable[[Tensor], None]) -> None:
        if param.requires_grad and param not in self._hooks:  # it may be unfrozen at any time
            self._hooks[param] = param.register_post_accumulate_grad_hook(hook)

    def _take(self, param: Tensor) -> None:
        gradient, param.grad = param.grad, None
        if gradient is not None:
            self._add(param, gradient, self.totals)

    def _add(self, param: Tensor, gradient: Tensor, totals: Accumulator) -> None:
        if totals.offload:
            with self._side.reading([gradient]):
                totals.add(param, gradient)
        else:
            totals.add(param, gradient)


def set_grad(param: Tensor, gradient: Tensor | None) -> None:
    """Set `.grad` to a gradient of any dtype. Setting None restores autograd's usual dtype."""
    param.grad = None
    param.grad_dtype = param.dtype if gradient is None else gradient.dtype  # type: ignore[attr-defined]
    param.grad = gradient
