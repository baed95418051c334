"""fp32 master weights for 16-bit weights, with any optimizer."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fp8lightning.optim import shards
from fp8lightning.optim.adam import FP8Adam
from fp8lightning.optim.decoding import decode_state, is_fp8_state, joined_weight, trained_dtype

MASTER_WEIGHT_KEY = "fp32_copy"
_16_BIT = (torch.bfloat16, torch.float16)


def keep_fp32_copies(optimizer: Optimizer) -> None:
    """Make `optimizer` keep fp32 master weights for 16-bit weights, and take gradients of any dtype.

    Call it before `load_state_dict`. It changes nothing for a weight that needs neither, nor for FP8Adam.
    The optimizer then also loads what FP8Adam saved. Load the weights first, to keep their low bits.
    """
    if isinstance(optimizer, FP8Adam) or hasattr(optimizer.step, "keeps_master_weights"):
        return
    plain_step, plain_load = optimizer.step, optimizer.load_state_dict

    @functools.wraps(plain_step)  # keeps the mark that a scheduler has left on it
    def step(self: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        stand_ins = _StandIns(self)
        with stand_ins.in_place():
            return plain_step(stand_ins.around(closure), **kwargs) if closure else plain_step(**kwargs)

    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        is_fp8 = is_fp8_state(state_dict)
        # torch casts the state to the dtype of the parameters that it finds in the groups.
        with _StandIns(self).in_place_for_loading():
            plain_load(decode_state(state_dict) if is_fp8 else state_dict)
        if is_fp8:
            _keep_low_bits(self, state_dict)

    step.keeps_master_weights = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
    optimizer.load_state_dict = MethodType(load_state_dict, optimizer)  # type: ignore[method-assign]


@torch.no_grad()
def _keep_low_bits(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """FP8Adam's 8 further bits of a 16-bit weight go to its master weight, or to itself if it is now fp32."""
    low_bits = {
        weight: bits
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        for weight, key in zip(group["params"], saved_group["params"], strict=True)
        if (bits := saved["state"].get(key, {}).get("low_bits")) is not None
    }
    dtype = trained_dtype([weight for weight in low_bits if weight.dtype == torch.float32])
    for weight, bits in low_bits.items():
        if weight.dtype in _16_BIT:
            optimizer.state[weight][MASTER_WEIGHT_KEY] = joined_weight(weight, bits, weight.dtype)
        elif weight.dtype == torch.float32 and dtype is not None:
            weight.copy_(joined_weight(weight, bits, dtype))


def drop_master_weights(optimizer: Optimizer) -> None:
    """Forget the master weights and their way of loading. The caller replaces `optimizer.step`."""
    if hasattr(optimizer.step, "keeps_master_weights"):
        del optimizer.load_state_dict
    for state in optimizer.state.values():
        state.pop(MASTER_WEIGHT_KEY, None)


class _StandIns:
    """Tensors that take the weights' places in an optimizer's groups and state, for one call."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.weights: dict[Tensor, Tensor] = {}  # stand-in -> weight

    @contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            self._enter()
            yield
        finally:
            self._leave()

    def around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure sees the model's own weights, and may clip their gradients through the groups."""

        def on_weights() -> Any:
            self._leave()
            loss = closure()
            self._enter()
            return loss

        return on_weights

    @contextmanager
    def in_place_for_loading(self) -> Iterator[None]:
        halves = [weight for weight in self._params() if weight.dtype in _16_BIT]
        # Only their dtype and device are read.
        masters = {weight: shards.local(weight).new_empty(0, dtype=torch.float32) for weight in halves}
        self._replace(masters)
        try:
            yield
        finally:
            self._replace({stand_in: weight for weight, stand_in in masters.items()})

    @torch.no_grad()
    def _enter(self) -> None:
        stand_ins = {}
        for weight in self._params():
            grad = weight.grad
            if weight.dtype in _16_BIT and (weight.requires_grad or grad is not None):
                stand_in = self._take_master(weight)
            elif grad is not None and grad.dtype != weight.dtype:
                stand_in = weight.detach()
            else:
                continue
            stand_in.requires_grad_(weight.requires_grad)
            stand_in.grad = None if grad is None else grad.to(stand_in.dtype)
            stand_ins[weight] = stand_in
        self.weights = {stand_in: weight for weight, stand_in in stand_ins.items()}
        self._replace(stand_ins)

    @torch.no_grad()
    def _leave(self) -> None:
        self._replace(self.weights)
        for stand_in, weight in self.weights.items():
            stand_in.grad = None
            if weight.dtype in _16_BIT:
                weight.copy_(stand_in)
                self.optimizer.state[weight][MASTER_WEIGHT_KEY] = stand_in.detach()
        self.weights = {}

    def _take_master(self, weight: Tensor) -> Tensor:
        """Out of the state for now, because optimizers take an empty state for their first step."""
        state = self.optimizer.state[weight]
        master = state.pop(MASTER_WEIGHT_KEY, None)
        if master is None or master.dtype != torch.float32:
            # State from before the master weight, such as Adagrad's sums, has the weight's dtype.
            state.update({k: v.float() for k, v in state.items() if getattr(v, "dtype", None) in _16_BIT})
            return weight.float()
        # Where the weight is no longer the rounded master weight, it was overwritten, and it wins.
        fp32, half = shards.local(master), shards.local(weight)
        torch.where(fp32.to(half.dtype) == half, fp32, half, out=fp32)
        return master

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def _replace(self, replacements: dict[Tensor, Tensor]) -> None:
        for group in self.optimizer.param_groups:
            group["params"][:] = [replacements.get(param, param) for param in group["params"]]
        state = self.optimizer.state
        state.update({new: state.pop(old) for old, new in replacements.items() if old in state})
