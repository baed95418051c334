"""Finding where a step's non-finite values begin, without a host sync.

The host learns of a skipped step some steps later, when its batch is gone. So the evidence is taken in every
step, as one scalar for each probed tensor, and stays on the device until then.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fp8lightning.layers.block import FusedBlock
from fp8lightning.layers.converted import is_active

_BYTES_PER_PASS = 2**26  # of activations that are kept until the forward pass ends, and read once more
_MOST_PROBES = 2**14  # for a step; it bounds a loop that never steps
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_HOOK_KEY: Any = "fp8lightning"  # always the same, or torch.compile would compile each step anew


class Place(NamedTuple):
    kind: Literal["input", "output", "loss", "gradient"]
    name: str = ""
    follows_gap: bool = False  # whether layers just before it were not probed

    def __str__(self) -> str:
        return "the loss" if self.kind == "loss" else f"the {self.kind} of {self.name or 'the model'!r}"


Probe = tuple[Place, Tensor]  # the scalar is finite if all values at the place are


class ForwardProbes:
    """Probes layers' inputs and outputs within a budget of bytes, and always the first and the last."""

    def __init__(self) -> None:
        self._probes: deque[Probe] = deque(maxlen=_MOST_PROBES)
        self._names: dict[nn.Module, str] = {}
        self._held: list[tuple[Place, Tensor]] = []
        self._latest: list[tuple[Place, Tensor]] = []  # the output of the last layer, if beyond the budget
        self._bytes, self._gap, self._thorough = 0, False, False

    @contextmanager
    def watching(self, models: Iterable[nn.Module], thorough: bool) -> Iterator[None]:
        """If `thorough`, it probes every layer, for which fused blocks run unfused."""
        if self in _watchers:  # one Fabric model calls another
            yield
            return
        self._thorough = thorough
        self._names = {layer: name for model in models for name, layer in _layers(model, "", thorough)}
        for layer in self._names:
            layer._forward_hooks[_HOOK_KEY] = _probe_layer
        _watchers.append(self)
        try:
            yield
        finally:
            _watchers.remove(self)
            for layer in self._names:
                layer._forward_hooks.pop(_HOOK_KEY, None)
            self._reduce()
            self._names = {}

    def add_loss(self, loss: Tensor) -> None:
        self._reduce()
        saw_no_layer = not self._probes or self._probes[-1][0].kind == "loss"
        self._probes.append((Place("loss", follows_gap=self._gap or saw_no_layer), loss))
        self._gap = False

    def take(self) -> list[Probe]:
        self._reduce()
        probes = list(self._probes)
        self._probes.clear()
        return probes

    def look(self, layer: nn.Module, inputs: object, output: object) -> None:
        if (name := self._names.get(layer)) is None:
            return
        self._gap |= bool(self._latest)
        self._latest = []
        if is_active(layer, FusedBlock) and not self._thorough:
            # Its matmuls spread a non-finite value to all tokens, so `_reduce` reads only the last one.
            # The next block keeps this output anyway.
            self._hold(Place("output", name), _tensors(output))
            return
        is_first = not self._held
        fresh = [x for x in _tensors(inputs) if is_first or x is not self._held[-1][1]]
        if is_first or self._fits(fresh):
            self._hold(Place("input", name), fresh)
        else:
            self._gap = True
        if self._fits(outputs := _tensors(output)):
            self._hold(Place("output", name), outputs)
        else:
            self._latest = [(Place("output", name, self._gap), tensor) for tensor in outputs]
        if self._thorough:
            self._reduce()

    def _fits(self, tensors: list[Tensor]) -> bool:
        total = self._bytes + sum(tensor.nbytes for tensor in tensors)
        if total <= _BYTES_PER_PASS:
            self._bytes = total
        return total <= _BYTES_PER_PASS or self._thorough

    def _hold(self, place: Place, tensors: list[Tensor]) -> None:
        if tensors:
            self._held += [(place._replace(follows_gap=self._gap), tensor) for tensor in tensors]
            self._gap = False

    @torch.no_grad()
    def _reduce(self) -> None:
        held = self._held + self._latest
        self._gap &= not self._latest
        self._held, self._latest, self._bytes = [], [], 0
        alike = defaultdict(list)
        for index, (_, tensor) in enumerate(held):
            if tensor.untyped_storage().size():  # FSDP frees a weight that a layer has returned
                alike[tensor.device, tensor.dtype].append(index)
        fused = {name for layer, name in self._names.items() if is_active(layer, FusedBlock)} if held else ()
        probed = [t[(-1,) * (t.ndim - 1)] if place.name in fused else t for place, t in held]
        peaks: dict[int, Tensor] = {}
        for indices in alike.values():
            tensors = [probed[index] for index in indices]
            peaks.update(zip(indices, torch._foreach_norm(tensors, math.inf), strict=True))
        self._probes.extend((held[index][0], peaks[index]) for index in sorted(peaks))


_watchers: list[ForwardProbes] = []


def _probe_layer(layer: nn.Module, inputs: object, output: object) -> None:
    """A plain function, so that a model can be copied or pickled while it is watched."""
    if not torch.compiler.is_compiling():
        for watcher in _watchers:
            watcher.look(layer, inputs, output)


def _layers(module: nn.Module, name: str, thorough: bool) -> Iterator[tuple[str, nn.Module]]:
    """The innermost modules that can take a hook. One inside a fused block or on a fused head unfuses it."""
    # A hook that torch.compile traces sees nothing, and costs a compilation when it goes.
    if isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
        return
    children = {} if "_orig_mod" in module._modules else dict(module.named_children())
    children.pop("parametrizations", None)
    if not thorough and "fp8_head_chunk" in vars(module):
        del children["lm_head"]
    if (
        not children
        or isinstance(module, nn.MultiheadAttention)
        or (is_active(module, FusedBlock) and not thorough)
    ):
        yield name, module
        return
    for key, child in children.items():
        yield from _layers(child, f"{name}.{key}" if name else key, thorough)


def _tensors(values: object) -> list[Tensor]:
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in _tensors(value)]
    if type(values) is not Tensor or values.dtype not in _DTYPES or values.layout != torch.strided:
        return []
    is_plain = not (values.is_nested or values.is_meta) and torch.func.debug_unwrap(values) is values
    return [values] if is_plain and values.numel() else []


def first_non_finite(places: Sequence[Place], values: Sequence[float]) -> tuple[Place, str] | None:
    """The place, and words for it."""
    index = next((i for i, value in enumerate(values) if not math.isfinite(value)), None)
    if index is None:
        return None
    place, before = places[index], places[index - 1] if index else None
    if place.kind == "gradient":
        return place, f"in the backward pass, at {place}"
    if place.follows_gap:
        start = before if before is not None and before.kind != "loss" else "the batch"
        return place, f"between {start} and {place}"
    if place.kind == "loss" and before is not None:
        return place, f"in the loss, after a finite {before.kind} of {before.name!r}: look at the labels too"
    return place, f"in {place}"
