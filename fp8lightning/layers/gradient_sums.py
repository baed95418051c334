"""Adding a weight's gradient to its sum over micro-batches where it is computed, past autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge


class GradientSums:
    """Where the sums are kept. Here that is `.grad`; a strategy may keep them in a dtype of its own.

    Only whoever runs the backward pass can know that nothing, such as DDP, awaits the gradients in autograd.
    """

    def __init__(self) -> None:
        self._has_node_hooks: dict[Tensor, bool] = {}

    def dtype_for(self, weight: Tensor) -> torch.dtype | None:
        """That of the weight's sum, or None if its gradient must go through autograd."""
        return weight.dtype if self.is_unobserved(weight) else None

    def get(self, weight: Tensor) -> Tensor | None:
        """The sum so far, to be changed in place."""
        return weight.grad

    def start(self, weight: Tensor, gradient: Tensor) -> None:
        weight.grad = gradient

    def is_unobserved(self, weight: Tensor, own_hooks: int = 0) -> bool:
        """Whether autograd would do nothing with the weight's gradient but add it to `.grad`."""
        if not (
            type(weight) is nn.Parameter
            and weight.requires_grad  # it may have been frozen since the forward pass
            and weight.is_contiguous()
            and not weight._backward_hooks
            and len(weight._post_accumulate_grad_hooks or ()) <= own_hooks
            # False under `autograd.grad` and `backward(inputs=...)`, which a backward pass may itself call.
            and torch.autograd._is_checkpoint_valid()
        ):
            return False
        if weight not in self._has_node_hooks or self.get(weight) is None:  # slow, so once for each sum
            self._has_node_hooks[weight] = _has_node_hooks(weight)
        return not self._has_node_hooks[weight]


def _has_node_hooks(weight: Tensor) -> bool:
    """Hooks on its AccumulateGrad node show only in the dict to which one more is added."""
    node = get_gradient_edge(weight).node
    with node.register_prehook(_nothing) as before, node.register_hook(_nothing) as after:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))


def _nothing(*_: object) -> None:
    pass


def sum_dtype(sums: GradientSums | None, weights: Sequence[Tensor]) -> torch.dtype | None:
    """The dtype in which `sums` takes the gradients of all these weights, if there is one."""
    if sums is None or torch.compiler.is_compiling():
        return None
    dtypes = {sums.dtype_for(weight) for weight in weights}
    return dtypes.pop() if len(dtypes) == 1 else None


def stacked_sum(sums: GradientSums, weights: Sequence[Tensor]) -> Tensor | None:
    """The weights' sums as one matrix, if they lie in memory as one: as a single matmul has left them."""
    first = sums.get(weights[0])
    if first is None or first.is_sparse or not first.is_contiguous():
        return None
    if len(weights) == 1:
        return first
    height, width = first.shape
    for weight in weights[1:]:
        part = sums.get(weight)
        if part is None or part.data_ptr() != first.data_ptr() + height * width * first.itemsize:
            return None
        if not (part.is_contiguous() and part.untyped_storage() is first.untyped_storage()):
            return None
        height += part.shape[0]
    return first.as_strided((height, width), (width, 1))


def deliver(sums: GradientSums | None, weight: Tensor, gradient: Tensor) -> Tensor | None:
    """Add a new gradient to its sum and return None; or return it, for autograd to do that."""
    dtype = sum_dtype(sums, [weight])
    if sums is None or dtype is None:
        return gradient
    total = sums.get(weight)
    if total is None:
        sums.start(weight, gradient.to(dtype))
    elif total.is_sparse:
        return gradient
    else:
        total.add_(gradient)
    return None
