"""The softmax's denominator. `values.softmax_grad` is its gradient."""

from torch import Tensor

from fp8lightning.ops.dispatch import op


@op("softmax")
def log_sum_exp(logits: Tensor) -> Tensor:
    """Of each row, in float32."""
    return logits.float().logsumexp(1)
