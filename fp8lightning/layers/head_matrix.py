"""The FP8 matrix of an LM head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8lightning.layers.matrix import FP8Matrix
from fp8lightning.ops.cast import cast
from fp8lightning.ops.fp8 import E4M3, E5M2, FP8Tensor
from fp8lightning.ops.producers.stack import STACK
from fp8lightning.ops.quantizer import Quantizer, ScaleGuesses


class HeadMatrix(FP8Matrix):
    """x W^T = (x - mean) W^T + mean W^T, with only the first product in FP8.

    A trained model's last hidden states share a large mean. Times the rounding error of W, it would shift
    each logit by the same amount at every token, and training would learn to undo a shift that the
    exported model does not have.
    """

    reads_high_precision_weight = True

    def __init__(
        self, name: str, guesses: ScaleGuesses, fast_accum: str, stored_transposed: bool = False
    ) -> None:
        # Most probabilities are under E4M3's range.
        super().__init__(name, guesses, E5M2, fast_accum, stored_transposed)
        self.centred_input = Quantizer(name, "input", E4M3, guesses)
        self.all_quantizers.append(self.centred_input)

    def centre(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        mean = x.mean(0, keepdim=True).to(weight.dtype)
        with torch.autocast(x.device.type, enabled=False):  # it would copy the full weight
            shift = F.linear(mean, weight.t() if self.stored_transposed else weight)[0]
        return mean, shift if bias is None else shift + bias

    def cast_input(self, x: Tensor, offset: Tensor | None, for_weight: bool) -> FP8Tensor:
        assert offset is not None
        centred = cast(self.centred_input, STACK, (x - offset,), True, False)
        if not for_weight:
            return centred
        plain = cast(self.input, STACK, (x,), False, True)
        return FP8Tensor(centred.data, centred.scale, plain.data_t, plain.scale_t)
