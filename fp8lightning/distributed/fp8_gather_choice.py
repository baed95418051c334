"""Which weights can be gathered as FP8 without changing any result: those that only FP8 matmuls read."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fp8lightning.distributed.collective_order import CollectiveOrder
from fp8lightning.layers.model_matrices import layer_groups


def exact_matrices(model: nn.Module) -> list[list[Tensor]]:
    """The weights of each FP8 matrix that no other module holds. Those of one matrix share a scale."""
    uses: Counter[Tensor | None] = Counter(
        p for module in model.modules() for p in module._parameters.values()
    )
    matrices = [
        group.weights for group in layer_groups(model) if not group.matrix.reads_high_precision_weight
    ]
    # A weight may be tied between FP8 layers that each multiply it alone: all give it the same scale.
    alone = Counter(weights[0] for weights in matrices if len(weights) == 1)
    tied = [[weight] for weight, count in alone.items() if count == uses[weight]]
    return tied + [weights for weights in matrices if len(weights) > 1 and all(uses[w] == 1 for w in weights)]


class GatherChoice:
    """Code can also read a weight without calling its layer, as a penalty on the weights does.

    So every weight is all-gathered in high precision until a backward pass has shown how it is used. Build
    this, and call `agreed`, while the model holds its shards.
    """

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        self._candidates = exact_matrices(model) if enabled else []
        self._layers = [(group, group.weights) for group in layer_groups(model)]
        self._read_directly: set[Tensor] = set()
        self._watched = False

    def watch(self, loss: Tensor, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Before a backward pass. `pairs` are each weight's shard and unsharded parameter."""
        if self._candidates:
            self._watched = True
            read = set(_leaves_of_torch_ops(loss))
            self._read_directly.update(shard for shard, full in pairs if full in read)

    def agreed(self, order: CollectiveOrder) -> list[list[Tensor]]:
        """The matrices to gather as FP8, the same on every rank."""
        if not self._candidates:
            return []
        ran = {weight for group, weights in self._layers if group.has_run for weight in weights}
        suitable = [self._watched and weights[0] in ran for weights in self._candidates]
        spoilt = [not self._read_directly.isdisjoint(weights) for weights in self._candidates]
        flags, count = order.on_any_rank(suitable + spoilt), len(self._candidates)
        return [weights for i, weights in enumerate(self._candidates) if flags[i] and not flags[count + i]]


def _leaves_of_torch_ops(loss: Tensor) -> Iterator[Tensor]:
    """The parameters that the loss reaches through one of torch's own ops, which no FP8 layer is."""
    seen = {loss.grad_fn}
    stack = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        node = stack.pop()
        for source, _ in node.next_functions:
            if source is not None and hasattr(source, "variable"):
                if not isinstance(node, BackwardCFunction):
                    yield source.variable
            elif source is not None and source not in seen:
                seen.add(source)
                stack.append(source)
