"""The floor of a Llama's step: its FP8 matmuls and its attention, and nothing else."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PretrainedConfig

from bench import workloads
from bench.clock import Clock

_FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def time_floor(options: argparse.Namespace, clock: Clock) -> None:
    config = workloads.build(options, 1, torch.device("meta"), torch.bfloat16).model.config
    tokens, width, inner = options.micro_batch * options.seq_len, config.hidden_size, config.intermediate_size
    queries, keys = (
        config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    layers = [(width, queries + 2 * keys), (queries, width), (width, 2 * inner), (inner, width)]
    with clock.device:
        block = [work for shape in layers for work in _linear(tokens, *shape)] + [_attention(options, config)]
        head = _linear(tokens, width, -(-config.vocab_size // 16) * 16)
    clock.start()
    for _ in range(clock.steps):
        for work in (block * config.num_hidden_layers + head) * options.accumulate:
            work()
        clock.tick(tokens * options.accumulate, 0.0)


def _linear(tokens: int, inputs: int, outputs: int) -> list[Callable[[], object]]:
    """Forward, with fast accumulation, and the two gradients. Zeros would draw less power and run faster."""

    def matmul(rows: int, columns: int, inner: int, fast: bool) -> Callable[[], object]:
        a, b = (torch.randn(n, inner, dtype=torch.bfloat16).to(torch.float8_e4m3fn) for n in (rows, columns))
        one = torch.ones(())
        return partial(torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return [
        matmul(tokens, outputs, inputs, True),
        matmul(tokens, inputs, outputs, False),
        matmul(outputs, inputs, tokens, False),
    ]


def _attention(options: argparse.Namespace, config: PretrainedConfig) -> Callable[[], object]:
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    shapes = [(options.micro_batch, count, options.seq_len, config.head_dim) for count in heads]
    qkv = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    gradient = torch.randn_like(qkv[0])

    def forward_and_backward() -> object:
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            output = F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(output, qkv, gradient)

    return forward_and_backward
