"""Dynamic loss scaling for fp16, kept on the device."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from fp8lightning.distributed.gradients import set_grad
from fp8lightning.distributed.norm import gradients_of
from fp8lightning.optim.shards import local

_GROWTH_INTERVAL = 2000
_SMALLEST_SCALE = 2.0**-14  # gradients that are not finite even so have another cause


class LossScale:
    """Halves after a step that overflowed, and doubles after 2000 that did not.

    Unlike torch's GradScaler it takes fp16 gradients, offloaded ones and optimizers that need a closure.
    """

    def __init__(self) -> None:
        self.scale = torch.tensor(2.0**16)
        self.good_steps = torch.zeros((), dtype=torch.int32)
        self._overflowed: Tensor | None = None
        self._unscaled: set[int] = set()
        self._upcast: list[Tensor] = []

    def scaled(self, loss: Tensor) -> Tensor:
        self.scale, self.good_steps = self.scale.to(loss.device), self.good_steps.to(loss.device)
        self.update()
        self._unscaled.clear()
        return loss * self.scale

    def update(self) -> None:
        """Put off until the next backward pass: several optimizers may step on the gradients of one."""
        if self._overflowed is not None:
            overflowed, self._overflowed = self._overflowed.to(self.scale), None
            torch._amp_update_scale_(self.scale, self.good_steps, overflowed, 2.0, 0.5, _GROWTH_INTERVAL)

    @torch.no_grad()
    def unscale(self, optimizer: Optimizer) -> None:
        """Once for each step, however often it is called."""
        key = key_of(optimizer)
        if key in self._unscaled:
            return
        self._unscaled.add(key)
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param.grad is not None and param.grad.dtype == torch.float16:  # it would lose small values
                set_grad(param, param.grad.float())
                self._upcast.append(param)
        divide(gradients_of(optimizer), self.scale)

    def after_step(self, non_finite: Tensor, losses: list[Tensor], across_ranks: bool) -> Tensor:
        """Whether the scale is to blame for non-finite gradients. It is not if any rank's loss is too."""
        device = self.scale.device if non_finite.is_cpu else non_finite.device
        total = (
            torch.stack([loss.float() for loss in losses]).sum() if losses else torch.zeros((), device=device)
        )
        total = total.to(device)
        if across_ranks:
            dist.all_reduce(total)
        overflowed = non_finite.to(device) & total.isfinite() & (self.scale > _SMALLEST_SCALE)
        self._overflowed = overflowed if self._overflowed is None else self._overflowed | overflowed
        while self._upcast:
            set_grad(self._upcast.pop(), None)
        return overflowed.to(non_finite.device)


@torch.no_grad()
def divide(gradients: list[Tensor], divisor: Tensor) -> None:
    """In place, wherever the gradients are."""
    parts = [local(gradient) for gradient in gradients]
    for device in {part.device for part in parts}:
        torch._foreach_div_([part for part in parts if part.device == device], divisor.to(device))


def key_of(optimizer: Optimizer) -> int:
    """The same for an optimizer and Lightning's wrappers of it."""
    return id(optimizer.param_groups[0])
