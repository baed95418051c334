"""Counting tokens, FLOPs, time and memory, for FP8Monitor."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor, nn


def model_input(batch: Any) -> Tensor | None:
    """The batch's `input_ids`, or else its first tensor."""
    if isinstance(batch, Tensor):
        return batch if batch.ndim else None
    if isinstance(batch, Mapping):
        batch = [batch.get("input_ids"), *batch.values()]
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return next((found for item in batch if (found := model_input(item)) is not None), None)
    return None


def count_tokens(batch: Any) -> int | Tensor:
    """Token ids without padding, vectors of features, or images. It does not wait for the device."""
    if isinstance(batch, Mapping) and getattr(mask := batch.get("attention_mask"), "ndim", 0) == 2:
        return mask.count_nonzero()  # type: ignore[union-attr]
    if (x := model_input(batch)) is None:
        return 0
    if x.ndim > 3 or x.ndim == 1:
        return len(x)
    return math.prod(x.shape[:-1]) if x.is_floating_point() else math.prod(x.shape[:2])


class FlopEstimate:
    """A model's FLOPs for one token, forward and backward. Recomputation does not count."""

    def __init__(self, model: nn.Module) -> None:
        config = _text_config(model)
        # Each token meets every matrix but the embeddings, and only its own experts.
        self.matmuls = 0.0
        for module in model.modules():
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                for weight in module.parameters(recurse=False):
                    is_experts = weight.ndim == 3 and hasattr(config, "num_experts_per_tok")
                    share = config.num_experts_per_tok / len(weight) if is_experts else weight.ndim >= 2
                    self.matmuls += (6 if weight.requires_grad else 4) * weight.numel() * share
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (
            getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // (heads or 1)
        )
        is_causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
        self.attention = (6 if is_causal else 12) * getattr(config, "num_hidden_layers", 0) * width

    def __call__(self, batch: Any) -> float:
        """Zero where the batch is not one of tokens or vectors, so that the count would be wrong."""
        x = model_input(batch)
        if x is None or x.ndim > 3:
            return 0.0
        return self.matmuls + self.attention * (x.shape[1] if x.ndim > 1 else 1)


def _text_config(model: nn.Module) -> Any:
    """That of the first Hugging Face model inside `model`, or None."""
    configs: Iterator[Any] = (getattr(module, "config", None) for module in model.modules())
    return next((config.get_text_config() for config in configs if hasattr(config, "get_text_config")), None)


def peak_flops(device: torch.device) -> float | None:
    """The device's dense bf16 FLOP/s, against which utilization is usually stated."""
    return get_available_flops(device, torch.bfloat16) if device.type == "cuda" else None


def peak_memory(device: torch.device) -> int:
    """On a GPU, the most that tensors have taken. On a CPU, the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Stopwatch:
    """Wall time that can be paused. Starting and stopping wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, 0.0
        self._started: float | None = None

    def start(self) -> None:
        self._started = self._now()

    def stop(self) -> None:
        if self._started is not None:
            self.seconds += self._now() - self._started
            self._started = None

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()
