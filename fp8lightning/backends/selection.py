"""Which layers go to FP8, and why the others do not."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from fp8lightning.layers.converted import plain_class
from fp8lightning.layers.forward_code import code_of

_INSIDE_ATTENTION = "nn.MultiheadAttention multiplies by its weights itself"
INPUT_LAYER, OUTPUT_LAYER = "input layer (keep_ends)", "output layer (keep_ends)"
HUGE_ROWS = "a few huge rows would flush the others to zero"
# The forward of a subclass of Linear that only restates the matmul, as Falcon's does.
_RESTATED = (
    "_2 = x @ self.weight.T\nif self.bias is None:\n    return _2\nreturn _2 + self.bias",
    "return torch.nn.functional.linear(x, self.weight, self.bias)",
)
_ADAPTER = re.compile(r"(^|[._])lora([._]|$)", re.IGNORECASE)
_ROUTER = re.compile(r"router|gate|gating|gating_network|shared_expert_gate")


@dataclass
class Findings:
    """What training has shown of the layers."""

    # For each layer that was seen to run: INPUT_LAYER, OUTPUT_LAYER, or None if it is neither.
    ends: dict[nn.Module, str | None] = field(default_factory=dict)
    outliers: set[nn.Module] = field(default_factory=set)
    by_order_alone: bool = False  # guess the other layers as checkpoints of version 1 did


class Selection(NamedTuple):
    candidates: dict[str, nn.Module]  # every linear layer, by name
    chosen: dict[str, nn.Module]  # those to convert
    high_precision: dict[str, str]  # by name, the reason why each other matmul is not converted
    first: list[nn.Module]
    last: list[nn.Module]
    heads: list[nn.Module]  # the last layers, if the model reads tokens


def select(
    model: nn.Module,
    exclude: tuple[str, ...] | Callable[[str, nn.Module], bool],
    keep_ends: bool,
    findings: Findings,
) -> Selection:
    names: dict[nn.Module, list[str]] = defaultdict(list)  # a module may be registered twice
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    by_name = {name: module for module, aliases in names.items() for name in aliases}
    layers = [module for module in names if _linear_class(module)]

    roles = {layer: _role(names[layer], by_name) for layer in layers}
    excluded = _excluded(exclude, {layer: names[layer] for layer in layers})
    ordinary = [layer for layer in layers if not roles[layer]]
    ends = _guess_ends(list(names), ordinary, findings.by_order_alone) | findings.ends
    chosen, others = {}, {}
    for layer in layers:
        reason = _obstacle(layer) or roles[layer] or excluded.get(layer)
        reason = reason or (
            HUGE_ROWS if layer in findings.outliers else ends.get(layer) if keep_ends else None
        )
        if reason:
            others[names[layer][0]] = reason
        else:
            chosen[names[layer][0]] = layer
    for module, (name, *_) in names.items():
        others.update(_other_matmuls(name, module))
    first, last = ([x for x in layers if ends.get(x) == end] for end in (INPUT_LAYER, OUTPUT_LAYER))
    candidates = {names[layer][0]: layer for layer in ordinary if not _obstacle(layer)}
    return Selection(candidates, chosen, others, first, last, last if any(map(_is_embedding, names)) else [])


def _linear_class(module: nn.Module) -> type[nn.Module] | None:
    # A model that has a Conv1D has imported transformers already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((cls for cls in (nn.Linear, conv1d) if isinstance(module, cls)), None)


def _obstacle(layer: Any) -> str | None:
    """What makes the layer more than a matmul by its own weight."""
    base, parameters = _linear_class(layer), dict(layer.named_parameters())
    assert base is not None
    if parametrize.is_parametrized(layer) or "weight" not in parameters:
        return "its weight is parametrized"
    is_plain = plain_class(layer).forward is base.forward or (
        base is nn.Linear and code_of(layer).body in _RESTATED
    )
    if not is_plain or "forward" in vars(layer):
        return "it has a forward of its own"
    if parameters.keys() - {"weight", "bias"}:
        return "it has parameters of its own"
    if isinstance(layer.weight, nn.UninitializedParameter):
        return "it is lazy, and has no weight yet"
    if layer.weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {layer.weight.dtype}"
    if type(layer.weight.data).__name__ not in ("Tensor", "DTensor", "FakeTensor"):
        return f"its weight is a {type(layer.weight.data).__name__}"
    return "it has no weights" if layer.weight.numel() == 0 else None


def _role(names: list[str], by_name: dict[str, nn.Module]) -> str | None:
    """What the layer is for, if that keeps it out of FP8."""
    for name in names:
        if _ADAPTER.search(name):
            return "LoRA adapter"
        for path in _lineage(name):
            module, (parent, _, last) = by_name[path], path.rpartition(".")
            if isinstance(module, nn.MultiheadAttention):
                return _INSIDE_ATTENTION
            if any(cls.__module__ == "torchmetrics.metric" for cls in type(module).__mro__):
                return "part of a metric"
            beside_experts = any("expert" in child for child in by_name[parent]._modules)
            if type(module).__name__.endswith("Router") or (beside_experts and _ROUTER.fullmatch(last)):
                return "expert router"
    return None


def _lineage(name: str) -> Iterator[str]:
    """The name, and those of the modules that hold it, down to the model's own, which is empty."""
    parts = name.split(".")
    return (".".join(parts[:end]) for end in range(len(parts), -1, -1))


def _excluded(
    exclude: tuple[str, ...] | Callable[[str, nn.Module], bool], names: dict[nn.Module, list[str]]
) -> dict[nn.Module, str]:
    # torch.compile adds `_orig_mod` to names; a pattern may have it or not.
    names = {
        layer: [*aliases, *(n.replace("_orig_mod.", "") for n in aliases)] for layer, aliases in names.items()
    }
    if callable(exclude):
        return {x: "excluded" for x in names if any(exclude(name, x) for name in dict.fromkeys(names[x]))}
    excluded = {}
    for pattern in exclude:
        found = [
            x for x in names if any(fnmatchcase(path, pattern) for n in names[x] for path in _lineage(n))
        ]
        if not found and pattern != "*":
            every = [aliases[-1] for aliases in names.values()]
            close = [name for name in every if pattern.strip("*.") in name] or get_close_matches(
                pattern, every
            )
            raise ValueError(
                f"The exclude pattern {pattern!r} matches no linear layer and no module that holds one. "
                f"A pattern must match a whole name, such as {', '.join(map(repr, (close or every)[-3:]))}; "
                "'*' stands for any part of it."
            )
        excluded.update(dict.fromkeys(found, f"excluded by {pattern!r}"))
    return excluded


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _guess_ends(modules: list[Any], layers: list[Any], by_order_alone: bool) -> dict[nn.Module, str | None]:
    """The first and last layers of a model that has not been seen to run."""
    if not layers:
        return {}
    embedded = any(map(_is_embedding, modules[: modules.index(layers[0])]))
    # A LightningModule may hold several Hugging Face models, or a head that is not registered last.
    heads = [m.get_output_embeddings() for m in modules if hasattr(type(m), "get_output_embeddings")]
    sizes = [module.num_embeddings for module in modules if _is_embedding(module)]
    over_tokens = [
        layer for layer in layers if getattr(layer, "out_features", None) == max(sizes, default=-1)
    ]
    if not by_order_alone:
        heads += [*(over_tokens if len(over_tokens) == 1 else ()), *_in_copies(modules[0], layers[-1])]
    ends: dict[nn.Module, str | None] = {} if embedded else {layers[0]: INPUT_LAYER}
    return ends | dict.fromkeys([layers[-1], *heads], OUTPUT_LAYER)


def _in_copies(model: nn.Module, layer: nn.Module) -> Iterator[nn.Module]:
    """The same layer in each child that is built like the one that holds it, as a reference model is."""
    children = [] if isinstance(model, nn.Sequential | nn.ModuleList) else model.children()
    linears = [{name: x for name, x in child.named_modules() if _linear_class(x)} for child in children]
    shapes = [{name: x.extra_repr() for name, x in each.items()} for each in linears]
    for own, shape in zip(linears, shapes, strict=True):
        for name in (name for name in own if own[name] is layer and len(own) > 1):
            yield from (other[name] for other, same in zip(linears, shapes, strict=True) if same == shape)


def _other_matmuls(name: str, module: nn.Module) -> Iterator[tuple[str, str]]:
    """Weights that are multiplied outside any linear layer, and that a user may expect to be in FP8."""
    kind = f"{name} {type(module).__name__}".lower()
    for own_name, weight in module.named_parameters(prefix=name, recurse=False):
        if isinstance(weight, nn.UninitializedParameter) or _linear_class(module):
            continue
        if isinstance(module, nn.MultiheadAttention) and weight.dim() == 2:
            yield own_name, _INSIDE_ATTENTION
        elif weight.dim() == 3 and ("expert" in kind or "moe" in kind):
            yield own_name, "experts stored as one 3-D parameter"
        elif weight.dim() == 2 and kind.endswith("router"):
            yield own_name, "expert router"
