"""Sums of gradients in a dtype of their own, on the device or on the host."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fp8lightning.distributed.scaling import amaxes, fp16_scale
from fp8lightning.ops.accumulate import add_into


class Total:
    """One running sum. Once made it only changes in place, so that any stream may hold it.

    An fp16 sum is stored times a power of two that follows its largest value, so it neither overflows
    nor flushes small gradients.
    """

    def __init__(self, first: Tensor, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.device = device
        self.scale = torch.ones((), device=device) if dtype == torch.float16 else None
        if self.scale is None and not offload:
            self.values = first.to(dtype)
        else:
            pinned = offload and device.type == "cuda"
            home = "cpu" if offload else device
            self.values = torch.empty(first.shape, dtype=dtype, device=home, pin_memory=pinned)
            self._write(first)

    def add(self, gradient: Tensor) -> None:
        with self.editing() as values:
            if values.dtype == torch.float32 and gradient.element_size() == 2 and not gradient.is_sparse:
                add_into(values, gradient)
            else:
                values.add_(gradient)

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """The sum on the device, to be changed in place."""
        values = self.read(self.device)
        yield values
        if values is not self.values:
            self._write(values)

    def read(self, device: torch.device) -> Tensor:
        """The true sum: in fp32 if it is stored scaled, and else in its own dtype."""
        values = self.values.to(device, non_blocking=True)
        return values if self.scale is None else values.float().div_(self.scale.to(device))

    def _write(self, values: Tensor) -> None:
        if self.scale is not None:
            self.scale.copy_(fp16_scale(amaxes([values])[0]))
            values = values.float() * self.scale
        # Rounded on the device: only then is the copy to the host asynchronous.
        self.values.copy_(values.to(self.values.dtype), non_blocking=True)


class Accumulator(dict[Tensor, Total]):
    """The sum of each parameter's gradients so far."""

    def __init__(self, dtype: torch.dtype, device: torch.device, offload: bool = False) -> None:
        super().__init__()
        self.dtype, self.device, self.offload = dtype, device, offload

    @property
    def stores_directly(self) -> bool:
        """Whether a sum is stored as it is: on the device, and not scaled."""
        return not self.offload and self.dtype != torch.float16

    def is_plain_for(self, param: Tensor) -> bool:
        """Whether autograd's own `.grad` already is the sum that this accumulator would keep."""
        return not self.offload and param.dtype == self._dtype_for(param) != torch.float16

    def add(self, param: Tensor, gradient: Tensor) -> None:
        """Add a gradient, which the caller gives up: it may become the sum itself."""
        if param in self:
            self[param].add(gradient)
        else:
            self[param] = Total(gradient, self._dtype_for(param), self.device, self.offload)

    def _dtype_for(self, param: Tensor) -> torch.dtype:
        return param.dtype if param.dtype == torch.float64 or param.is_complex() else self.dtype
