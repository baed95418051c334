"""Adding a gradient to a sum of another dtype, for which torch's own GPU kernel is not vectorized."""

from torch import Tensor

from fp8lightning.ops.dispatch import op


@op("accumulate")
def add_into(total: Tensor, part: Tensor) -> Tensor:
    """`total += part`, for tensors of one shape."""
    return total.add_(part)
