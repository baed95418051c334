"""The cross entropy of each row of logits, and its gradient. A row whose target is negative is ignored."""
# mypy: disable-error-code="no-untyped-def"

import torch
from torch import Tensor

from fp8lightning.ops.dispatch import agrees_on, op, sample_like
from fp8lightning.ops.jit import jit, tl
from fp8lightning.ops.launch import Launcher, dense
from fp8lightning.ops.producers.base import Inputs, Producer, inside, load_tile
from fp8lightning.ops.tiles import TILES


@jit
def _cross_entropy(logits, targets, losses, log_sum_exps, N: tl.constexpr, BN: tl.constexpr):
    """A program walks along one row."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * N
    peak, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, N, BN):
        cols = start + tl.arange(0, BN)
        values = tl.load(row + cols, mask=cols < N, other=-float("inf")).to(tl.float32)
        last_peak, peak = peak, tl.maximum(peak, tl.max(values))
        total = total * tl.exp(last_peak - peak) + tl.sum(tl.exp(values - peak))
    log_sum_exp, target = peak + tl.log(total), tl.load(targets + index)
    hit = tl.load(row + target, mask=(target >= 0) & (target < N), other=0.0).to(tl.float32)
    tl.store(losses + index, tl.where(target >= 0, log_sum_exp - hit, 0.0))
    tl.store(log_sum_exps + index, log_sum_exp)


def _kernel(launch: Launcher, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    (height, width), tile = logits.shape, TILES["cross_entropy"]
    losses, log_sum_exps = (logits.new_empty(height, dtype=torch.float32) for _ in range(2))
    launch(
        "cross_entropy", _cross_entropy, (height, 1, 1), tile.warps,
        dense(logits), dense(targets), losses, log_sum_exps, width, min(tile.width, 1 << width.bit_length()),
    )  # fmt: skip
    return losses, log_sum_exps


def _sample(logits: Tensor, targets: Tensor, height: int = 3, width: int = 0) -> tuple[Tensor, Tensor]:
    width = width or logits.shape[1]
    spread = torch.linspace(-1, width - 1, height, device="cpu")  # the first row is ignored
    return sample_like(logits, height, width), spread.to(targets)


@op(_kernel, lambda logits, targets: (logits.shape[1], logits.dtype, targets.dtype), agrees_on(_sample))
def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and its log-sum-exp, in float32."""
    log_sum_exp = logits.float().logsumexp(1)
    hit = logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return torch.where(targets >= 0, log_sum_exp - hit, 0.0), log_sum_exp


@jit
def _softmax_grad(arguments, rows, cols, M, N):
    logits, targets, log_sum_exp = arguments
    mask = inside(rows, cols, M, N)
    targets = tl.load(targets + rows, mask=rows < M, other=-1).to(tl.int32)[:, None]
    log_sum_exp = tl.load(log_sum_exp + rows, mask=rows < M, other=0.0)[:, None]
    values = tl.exp(load_tile(logits, rows, cols, N, mask) - log_sum_exp)
    values -= (targets == cols[None, :]).to(tl.float32)
    return (tl.where(mask & (targets >= 0), values, 0.0),)


class SoftmaxGrad(Producer):
    """The gradient of the logits, of (logits, targets, log-sum-exp). No entry is beyond 1."""

    function = staticmethod(_softmax_grad)
    tile_name = "softmax_grad"

    def values(self, inputs: Inputs) -> Tensor:
        logits, targets, log_sum_exp = inputs
        hit = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        grad = (logits.float() - log_sum_exp[:, None]).exp() - hit.float()
        return torch.where(targets[:, None] >= 0, grad, 0.0)

    def sample(self, inputs: Inputs, height: int, width: int) -> Inputs:
        logits, targets = _sample(inputs[0], inputs[1], height, width)
        return logits, targets, logits.float().logsumexp(1)


SOFTMAX_GRAD = SoftmaxGrad("softmax_grad")
