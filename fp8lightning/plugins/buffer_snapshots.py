"""Undoing what a skipped step wrote to buffers, such as BatchNorm's statistics, without a host sync."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn

from fp8lightning.optim.shards import local

_LARGE_BYTES = 2**18  # a larger buffer is copied only if it is known to change

Slot = tuple[nn.Module, str]  # a buffer's module and name


class BufferSnapshots:
    """The buffers as they were before the forward passes that each optimizer has yet to step on."""

    def __init__(self) -> None:
        self._snapshots: list[tuple[int, _Snapshot]] = []  # each with the number of steps before it
        self._steps = 0
        self._last_steps: dict[int, int] = {}  # by optimizer
        self._large = _LargeBuffers()

    def before_forward(self, models: Iterable[nn.Module]) -> None:
        if self._snapshots and self._snapshots[-1][0] == self._steps:
            return
        # Optimizers may step in turn, with forward passes between. Fabric shows each only at its first step.
        kept = max(len(self._last_steps) - 1, int(self._steps == 1))
        del self._snapshots[: max(0, len(self._snapshots) - kept)]
        self._snapshots.append((self._steps, _Snapshot(dict(_buffers_of(models)), self._large)))

    def after_step(self, optimizer_key: int, skipped: Tensor) -> None:
        last_step = self._last_steps.get(optimizer_key, 0)
        self._steps += 1
        self._last_steps[optimizer_key] = self._steps
        # The oldest one since this optimizer's last step. Later ones may hold what is now undone.
        while len(self._snapshots) > 1 and self._snapshots[-2][0] >= last_step:
            self._snapshots.pop()
        if self._snapshots:
            self._snapshots[-1][1].restore(skipped)
            self._large.find_changes()


class _LargeBuffers:
    """Tells those that training writes to from constants, such as a causal mask or a table of features."""

    def __init__(self) -> None:
        self.changing: set[Slot] = set()
        self.on_trial: dict[Slot, Tensor] = {}  # copies on the host, during a buffer's first step
        self._versions: dict[Slot, tuple[Tensor, int]] = {}
        self._seen: set[Slot] = set()
        self._rewritten: set[Slot] = set()  # with the same values, as by DDP's broadcast

    def watch(self, slot: Slot, buffer: Tensor) -> None:
        if slot not in self._seen:
            self._seen.add(slot)
            self.on_trial[slot] = _values(buffer).to("cpu", copy=True)
        if slot not in self._rewritten:
            self._versions[slot] = buffer, buffer._version

    def find_changes(self) -> None:
        for slot, (buffer, version) in self._versions.items():
            if buffer._version != version:
                (self._rewritten if slot in self.on_trial else self.changing).add(slot)
        self._versions.clear()
        self.on_trial.clear()


class _Snapshot:
    """Small buffers are joined by dtype, so that a few launches serve any number of them."""

    def __init__(self, buffers: dict[Slot, Tensor], large: _LargeBuffers) -> None:
        self._buffers, self._large = buffers, large
        groups: dict[Hashable, list[Slot]] = defaultdict(list)
        for slot, buffer in buffers.items():
            if local(buffer).nbytes <= _LARGE_BYTES:
                groups[buffer.device, buffer.dtype].append(slot)
            elif slot in large.changing:
                groups[slot].append(slot)
            else:
                large.watch(slot, buffer)
        self._copies = [(slots, _joined([buffers[slot] for slot in slots])) for slots in groups.values()]

    @torch.no_grad()
    def restore(self, skipped: Tensor) -> None:
        for slot, on_host in self._large.on_trial.items():
            # Neither a write through `.data` nor BatchNorm's kernel shows in a tensor's version.
            buffer = self._buffers.get(slot)
            if buffer is not None and _differs(buffer, on_host):
                self._large.changing.add(slot)
                self._copies.append(([slot], on_host.to(buffer.device).flatten()))
        for slots, before in self._copies:
            _write_back([self._buffers[slot] for slot in slots], before, skipped)
        for (module, name), old in self._buffers.items():
            new = module._buffers.get(name)
            if new is not None and new is not old and _layout(new) == _layout(old):  # `self.mean = ...`
                module._buffers[name] = chosen = new.clone()  # `new` may be a view of anything
                torch.where(skipped.to(new.device), local(old), local(new), out=local(chosen))


def _write_back(buffers: list[Tensor], before: Tensor, skipped: Tensor) -> None:
    targets, sizes = [_values(buffer) for buffer in buffers], [local(buffer).numel() for buffer in buffers]
    if sum(sizes) != len(before) or any(
        (t.dtype, t.device) != (before.dtype, before.device) for t in targets
    ):
        return  # resized, cast or moved in place since
    now = _joined(buffers)
    torch.where(skipped.to(now.device), before, now, out=now)
    torch._foreach_copy_(
        targets, [part.view_as(t) for part, t in zip(now.split(sizes), targets, strict=True)]
    )


def _buffers_of(models: Iterable[nn.Module]) -> Iterator[tuple[Slot, Tensor]]:
    for module in (module for model in models for module in model.modules()):
        for name, buffer in module._buffers.items():
            if buffer is not None and _is_writable(local(buffer)):
                yield (module, name), buffer


def _is_writable(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor  # not lazy
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
        and (tensor.is_contiguous() or 0 not in tensor.stride())  # not expanded
    )


def _values(buffer: Tensor) -> Tensor:
    """Writing to it leaves the version alone: a graph that awaits its backward pass may hold the buffer."""
    return local(buffer).data


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([_values(buffer).flatten() for buffer in buffers])


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _differs(buffer: Tensor, on_host: Tensor) -> bool:
    return local(buffer).shape == on_host.shape and bool((_values(buffer).cpu() != on_host).any())
