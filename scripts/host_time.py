"""The host's time for one fused Llama block's forward and backward pass, in a micro-batch after the first.

    python scripts/host_time.py

The tensors are tiny, so the GPU never keeps the host waiting. As in train.py, the weights' casts are cached
and the gradients are summed in fp32. The difference between two depths leaves out all but the blocks.
"""

import argparse
import contextlib
import io
import time
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from fp8lightning import FP8FSDPStrategy, FP8Precision

_DEPTHS = 2, 10
_UNTIMED = 2  # micro-batches, which compile the kernels, cast the weights and start the sums


class TimedLlama(LightningModule):
    def __init__(self, depth: int) -> None:
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
        config = LlamaConfig(
            **sizes, num_hidden_layers=depth, num_attention_heads=2, num_key_value_heads=1, use_cache=False
        )
        self.model = LlamaForCausalLM(config)
        self.seconds: list[float] = []

    def training_step(self, ids: Tensor) -> Tensor:
        return self.model(ids, labels=ids).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_start(self, *_: Any) -> None:
        torch.get_device_module(self.device).synchronize()
        self._started = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def micro_batch_seconds(depth: int, repeats: int, device: str) -> list[float]:
    count, module = _UNTIMED + repeats + 1, TimedLlama(depth)  # the last one has the optimizer's step
    trainer = Trainer(
        accelerator=device,
        devices=1,
        strategy=FP8FSDPStrategy(accumulate_dtype="fp32"),
        plugins=[FP8Precision(weight_dtype="bf16")],
        accumulate_grad_batches=count,
        max_steps=1,
        barebones=True,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(module, iter(torch.randint(256, (count, 1, 16))))
    return module.seconds[_UNTIMED:-1]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=200, help="micro-batches, of which the fastest counts")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU only emulates FP8")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU. --device cpu tries the script, but times the arithmetic too.")
    fastest = [min(micro_batch_seconds(depth, options.repeats, options.device)) for depth in _DEPTHS]
    for depth, seconds in zip(_DEPTHS, fastest, strict=True):
        print(f"{depth} blocks: {1e6 * seconds:.0f} us")
    print(f"Each block: {1e6 * (fastest[1] - fastest[0]) / (_DEPTHS[1] - _DEPTHS[0]):.0f} us")


if __name__ == "__main__":
    main()
