"""FP8Adam and FP8AdamW: torch's optimizers, on FP8 state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fp8lightning.formats import check_version
from fp8lightning.ops.adam import AdamSettings
from fp8lightning.ops.adam_update import adam_update
from fp8lightning.optim import shards
from fp8lightning.optim.offload import Streamer
from fp8lightning.optim.state import STATE_VERSION, build_state, is_current

VERSION_KEY = "fp8_state_version"


class FP8Adam(torch.optim.Adam):
    """`torch.optim.Adam` with both moments in about 2.1 bytes a parameter, and the same arguments.

    A bf16 or fp16 weight gets 8 more bits here, so it needs no master weight. With `offload`, the state
    lives on the host. `foreach`, `capturable` and `fused` choose among torch's implementations, so they do
    not change the step. Three optional attributes are read in each step, after the closure has run:

    - `grad_scale`: a scalar tensor by which the gradients are divided.
    - `found_inf`: a scalar tensor; if it is not zero, weights, state and step counts stay as they are.
    - `gradients`: parameter -> gradient, used in place of `.grad` for the parameters in it.
    """

    # `_step_supports_amp_scaling` is not set: Lightning's mixed precision refuses to clip under it.
    offload = False
    gradients: Mapping[Tensor, Tensor] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        offload: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if differentiable:
            raise ValueError("FP8 state cannot be differentiated: use torch.optim.Adam or AdamW for that.")
        # Not `super()`: in FP8AdamW that is torch's AdamW, which takes no decoupled_weight_decay.
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        self.offload = offload
        self._adopt_state({})

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            by_device = defaultdict(list)
            for param in group["params"]:
                grad = self.gradients.get(param, param.grad) if self.gradients else param.grad
                if grad is not None:
                    by_device[shards.local(param).device].append((param, _local_gradient(grad, param)))
            for device, pairs in by_device.items():
                self._step_on(device, group, pairs)
        return loss

    def init_state(self) -> None:
        """Create the state of every trainable parameter, as before its first step."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.requires_grad:
                    self._state_of(param, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what FP8Adam or `torch.optim.Adam` saved. Full tensors are cut to this rank's shard."""
        states: dict[Tensor, Any] = {}

        # torch would cast the FP8 values to the weight's dtype, so the state goes round it, between the
        # user's hooks.
        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            states.update(self._build_saved_states(saved))
            return {**saved, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self._adopt_state(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "offload": self.offload}

    def _build_saved_states(self, saved: dict[str, Any]) -> dict[Tensor, Any]:
        states = {}
        # torch reports groups that do not match, right after this.
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
            check_version("This optimizer state", saved_group.get(VERSION_KEY, STATE_VERSION), STATE_VERSION)
            amsgrad = saved_group.get("amsgrad", False)
            for param, key in zip(group["params"], saved_group["params"], strict=False):
                if state := saved["state"].get(key):
                    states[param] = build_state(param, amsgrad, self.offload, state)
        return states

    def _adopt_state(self, states: dict[Tensor, Any]) -> None:
        self.state.update(states)
        for settings in (self.defaults, *self.param_groups):
            settings[VERSION_KEY] = STATE_VERSION

    def _state_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state, amsgrad = self.state[param], bool(group["amsgrad"])
        if not is_current(state, shards.local(param), amsgrad, self.offload):
            state = self.state[param] = build_state(param, amsgrad, self.offload, state)
        return state

    def _step_on(
        self, device: torch.device, group: dict[str, Any], pairs: list[tuple[Tensor, Tensor]]
    ) -> None:
        settings = self._settings(group, device)
        states = [self._state_of(param, group) for param, _ in pairs]
        torch._foreach_add_([state["step"] for state in states], [1 - settings.skip] * len(states))
        streamed = self.offload or any(grad.device != device for _, grad in pairs)
        streamer = Streamer(device) if streamed else None
        update = streamer.update if streamer else adam_update
        for (param, grad), state in zip(pairs, states, strict=True):
            weight = shards.local(param)
            if weight.numel() == 0:
                continue
            dense = weight.contiguous()
            tensors = {key: shards.local(value) for key, value in state.items() if key != "step"}
            update(dense, grad.contiguous(), tensors, state["step"], settings, shards.first_index(param))
            if dense is not weight:
                if streamer:
                    streamer.wait()
                weight.copy_(dense)
        # Autograd and caches of FP8 weights must see that a kernel wrote to them.
        torch.autograd.graph.increment_version([t for p, _ in pairs for t in {p, shards.local(p)}])
        if streamer:
            streamer.wait()

    def _settings(self, group: dict[str, Any], device: torch.device) -> AdamSettings:
        def scalar(value: Tensor | float | None, default: float = 0.0) -> Tensor:
            if isinstance(value, Tensor) and (not value.is_cpu or device.type == "cpu"):
                return shards.local(value).detach().to(device, torch.float32, copy=True).reshape(())
            # A fill, unlike a copy from the host, does not wait for the device.
            return torch.full(
                (), default if value is None else float(value), dtype=torch.float32, device=device
            )

        decay, decoupled = float(group["weight_decay"]), group["decoupled_weight_decay"]
        return AdamSettings(
            lr=scalar(group["lr"]),
            grad_factor=(-1 if group["maximize"] else 1) / scalar(getattr(self, "grad_scale", None), 1.0),
            skip=scalar(getattr(self, "found_inf", None)).ne(0).float(),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            l2_penalty=0.0 if decoupled else decay,
            weight_decay=decay if decoupled else 0.0,
        )


class FP8AdamW(FP8Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` on FP8 state. See `FP8Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        offload: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            offload=offload,
            decoupled_weight_decay=True,
        )


def _local_gradient(grad: Tensor, param: Tensor) -> Tensor:
    if grad.layout != torch.strided:
        raise RuntimeError(
            "FP8Adam does not take sparse gradients: use sparse=False, or torch.optim.SparseAdam."
        )
    if grad.shape == param.shape:
        return shards.own_rows(grad, param)
    if grad.shape != shards.local(param).shape:
        raise ValueError(
            f"A gradient of shape {tuple(grad.shape)} was given for a parameter of shape "
            f"{tuple(param.shape)}. It must have the parameter's shape, or that of this rank's shard."
        )
    return grad
