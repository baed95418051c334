"""The engine of a token model's FP8 output layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.layers.linear import NativeLinear
from fp8lightning.ops.cast import cast
from fp8lightning.ops.fp8 import E4M3, E5M2, Cast
from fp8lightning.ops.site import Site


class CentredLinear(NativeLinear):
    """x @ W.T = (x - mean) @ W.T + W @ mean, with only the first product in FP8.

    A trained model's last hidden states share a large mean. Times the rounding error of W, it would shift
    each logit by the same amount at every token, and training would learn to undo a shift that the
    exported model does not have.
    """

    reads_wide_weight = True

    def __init__(self, name: str, fast_accum: str, transposed: bool) -> None:
        super().__init__(name, E5M2, fast_accum, transposed)  # most probabilities are under E4M3's range
        self.centred = Site(name, "input", E4M3)

    def cast_input(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, for_weight: bool
    ) -> tuple[Cast, Cast, Tensor | None]:
        mean = x.mean(0, keepdim=True).to(weight.dtype)
        with torch.autocast(x.device.type, enabled=False):  # it would copy the whole weight
            shift = F.linear(mean, weight.t() if self.transposed else weight)[0]
        centred = cast(self.centred, "plain", x - mean, columns=False)
        whole = cast(self.input, "plain", x, rows=False) if for_weight else centred
        return centred, whole, shift if bias is None else shift + bias
