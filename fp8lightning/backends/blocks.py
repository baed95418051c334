"""Choosing the blocks of a model: the modules that are compiled, gathered and reduced as one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

BlockNames = Sequence[str | type[nn.Module]]
_LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(model: nn.Module, names: BlockNames | None = None) -> list[nn.Module]:
    """The blocks in the model's order, none inside another. What is left over forms the root unit.

    `names` are classes, class names or globs over module names. Without them the blocks are the outermost
    members of lists, such as a transformer's layers. A module that shares a weight with another part of
    the model is never a block, as tied weights must be in one unit.
    """
    uses = _uses(model)

    def self_contained(module: nn.Module) -> bool:
        own = _uses(module)
        times = sum(other is module for _, other in model.named_modules(remove_duplicate=False))
        return bool(own) and all(uses[param] == count * times for param, count in own.items())

    chosen = _listed(model) if names is None else _named(model, names)
    return list(
        dict.fromkeys(_outermost(model, {m for m in chosen if _is_callable(m) and self_contained(m)}))
    )


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(param for _, param in module.named_parameters(remove_duplicate=False))


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not isinstance(module, nn.ParameterList)


def _listed(model: nn.Module) -> Iterator[nn.Module]:
    """Members of lists. A member that is mostly a stack of layers yields to those layers."""
    for child in model.children():
        # A dictionary's plain layers, such as embeddings and LoRA adapters, are often read without a call.
        listed = isinstance(model, _LISTS) or (isinstance(model, nn.ModuleDict) and _has_children(child))
        if listed and _is_callable(child) and not _holds_most_in_a_list(child, model):
            yield child
        else:
            yield from _listed(child)


def _holds_most_in_a_list(member: nn.Module, siblings: nn.Module) -> bool:
    """Whether the member is over half of its list's weights, and itself holds a stack of like layers."""
    size = sum(param.numel() for param in member.parameters())
    if 2 * size <= sum(param.numel() for param in siblings.parameters()):
        return False
    stacks = (inner for inner in member.modules() if isinstance(inner, _LISTS))
    return any(_repeats_a_composite(stack) for stack in stacks)


def _repeats_a_composite(stack: nn.Module) -> bool:
    kinds = Counter(type(member) for member in stack.children() if _has_children(member))
    return any(count > 1 for count in kinds.values())


def _named(model: nn.Module, names: BlockNames) -> Iterator[nn.Module]:
    modules = [(path, module) for path, module in model.named_modules() if path]
    for name in names:
        found = [module for path, module in modules if _matches(name, path, module)]
        if not found:
            kinds = sorted({type(module).__name__ for _, module in modules if _has_children(module)})
            raise ValueError(
                f"blocks={name!r} matches no module. Give a class, a class name or a glob over module names "
                f"such as 'model.layers.*'. This model has: {', '.join(kinds)}."
            )
        yield from found


def _matches(name: str | type[nn.Module], path: str, module: nn.Module) -> bool:
    if isinstance(name, type):
        return isinstance(module, name)
    return fnmatchcase(path, name) or any(kind.__name__ == name for kind in type(module).__mro__)


def _outermost(model: nn.Module, chosen: set[nn.Module]) -> Iterable[nn.Module]:
    for child in model.children():
        yield from [child] if child in chosen else _outermost(child, chosen)
