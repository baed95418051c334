"""Stopping a long run of skipped steps, with the name of the layer at which non-finite values begin."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp8lightning.optim.shards import local

_STEPS_BETWEEN_READS = 5


class ConsecutiveSkips:
    """One optimizer's skipped steps in a row. The host reads the count some steps late, so it never waits."""

    def __init__(self) -> None:
        self._length: Tensor | int = 0
        self._steps = 0
        self._on_its_way: tuple[Tensor, torch.cuda.Event | None] | None = None
        self._finder: _NonFiniteFinder | None = None

    def count(self, bad: Tensor, model: nn.Module, limit: int) -> None:
        self._length = length = (self._length + 1) * bad
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_READS:
            return
        if self._on_its_way is not None:
            earlier, copied = self._on_its_way
            if copied is not None:
                copied.synchronize()
            if int(earlier) >= limit:
                self._finder = _NonFiniteFinder(model)
        on_host = length.to("cpu", non_blocking=True)
        self._on_its_way = on_host, torch.cuda.current_stream().record_event() if length.is_cuda else None

    def judge(self, bad: Tensor, limit: int) -> None:
        """Stop if the step that was watched for its first bad layer is bad too."""
        if self._finder is not None:
            place = self.close()
            if bad and int(self._length) >= limit:
                raise FloatingPointError(
                    f"The gradients of {int(self._length) + 1} steps in a row were not finite. The first "
                    f"non-finite value is in {place}. No such step has changed the weights. Check the "
                    "data and the learning rate; if the layer's values are merely large, `exclude` it."
                )

    def close(self) -> str:
        finder, self._finder = self._finder, None
        return "" if finder is None else finder.close()


class _NonFiniteFinder:
    """Watches every layer's output until it is closed. That waits for the device, so only while stopping."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._found = model, ""
        self._names = {m: name for name, m in model.named_modules() if not any(True for _ in m.children())}
        self._hooks = [module.register_forward_hook(self._look) for module in self._names]

    @torch.compiler.disable
    def _look(self, module: nn.Module, inputs: object, output: object) -> None:
        if not self._found and not _is_finite(output):
            side = "output" if _is_finite(inputs) else "input"
            self._found = f"the {side} of {self._names[module]!r}"

    def close(self) -> str:
        """Where the first non-finite value was. Call it while the gradients exist."""
        for hook in self._hooks:
            hook.remove()
        if self._found:
            return self._found
        for name, param in reversed(list(self._model.named_parameters())):
            if not _is_finite(param.grad):
                return f"the gradient of {name!r}; all layers' outputs were finite, so look at the loss too"
        return "a gradient that another rank holds, or the gradient norm"


def _is_finite(values: object) -> bool:
    tensors = (local(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return all(t.isfinite().all() for t in tensors if t.is_floating_point() and not t.is_sparse)
