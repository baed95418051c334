"""What reaches cuBLAS. Fake CUDA tensors take the GPU's path and enforce its sizes, without a GPU."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from fp8lightning import convert
from fp8lightning.ops import matmul
from fp8lightning.ops.cast import cast
from fp8lightning.ops.dispatch import KernelMismatchError, KernelTarget, targeting
from fp8lightning.ops.fp8 import E4M3
from fp8lightning.ops.producers.stack import STACK
from fp8lightning.ops.quantizer import Quantizer
from tests.kernel_harness import kernel_device, simulated_cublas
from tests.models import causal_lm, error, gradients, padded_batch


@contextlib.contextmanager
def gpu_matmuls():
    """Both back ends take their GPU path, to a matmul with all of cuBLASLt's rules, and only there."""

    def unchecked(kernel):
        return lambda *args: kernel(None, *args)

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "is_cpu", False),
        targeting(KernelTarget("cpu")),  # which no tensor now claims to be on, so casts run their definitions
        mock.patch.object(matmul, "_multiply", unchecked(matmul._scaled_mm)),
        mock.patch.object(matmul, "_multiply_add", unchecked(matmul._scaled_addmm)),
        simulated_cublas() as calls,
    ):
        yield calls


@pytest.mark.parametrize("name", ["scaled_mm", "scaled_addmm", "scaled_addmm_"])
def test_a_matmul_that_is_wrong_stops_the_run(name):
    x = torch.randn(16, 16)
    with kernel_device(compile=False) as device:
        a, total = cast(Quantizer("", "input", E4M3), STACK, [x.to(device)]), x.to(device)
        right = getattr(F, name)
        with (
            mock.patch.object(F, name, lambda *args, **options: 2 * right(*args, **options)),
            pytest.raises(KernelMismatchError),
        ):
            matmul.scaled_matmul(a, a, (16, 16), torch.float32, False)
            matmul.scaled_matmul_add(total, a, a, False, in_place=name.endswith("_"))


def test_the_stand_in_refuses_a_ragged_matmul():
    a, one = torch.zeros(16, 24).to(torch.float8_e4m3fn), torch.ones(())
    with pytest.raises(RuntimeError, match="divisible by 16"), gpu_matmuls():
        torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32)


@pytest.mark.parametrize(
    "options", [{}, {"backend": "torchao"}, {"backend": "torchao", "scaling": "rowwise_with_gw_hp"}]
)
@pytest.mark.parametrize("kind", [nn.Linear, lambda i, o: Conv1D(o, i)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 50, 70), (17, 32, 48)])
def test_a_layer_of_any_size_gives_cublas_legal_operands(options, kind, dtype, shape):
    layer, x = kind(*shape[1:]).to(dtype), torch.randn(shape[:2], dtype=dtype, requires_grad=True)
    convert(layer, keep_ends=False, **options)

    def run():
        y = layer(x)
        return y, *torch.autograd.grad(y, [x, layer.weight], torch.ones_like(y))

    with gpu_matmuls() as calls:
        actual = run()
    assert len(calls) == (2 if "scaling" in options else 3)
    assert error(actual, run()) < 0.01


@pytest.mark.parametrize("frozen", ["nothing", "k_proj"])
@pytest.mark.parametrize(("sizes", "batch"), [((40, 10, 50), (3, 13)), ((64, 16, 96), (3, 16))])
def test_fused_layers_give_cublas_legal_operands(frozen, sizes, batch):
    config = dict(zip(("hidden_size", "head_dim", "intermediate_size"), sizes, strict=True))
    model, batch = causal_lm("Qwen2", **config), padded_batch(*batch)
    for name, param in model.named_parameters():
        param.requires_grad_(frozen not in name)
    convert(model, keep_ends=False, head_chunk=25)
    twin = copy.deepcopy(model)
    with gpu_matmuls() as calls:
        model(**batch).loss.backward()
    twin(**batch).loss.backward()
    assert len(calls) == 2 * (12 if frozen == "nothing" else 13) + 2 * 3
    assert error(gradients(model), gradients(twin)) < 1e-4


@pytest.mark.parametrize("backend", ["native", "torchao"])
@pytest.mark.parametrize(
    ("fast_accum", "expected"),
    [
        (None, [True, False, False]),
        ("forward", [True, False, False]),
        ("all", [True] * 3),
        ("none", [False] * 3),
    ],
)
def test_fast_accum_reaches_each_matmul(backend, fast_accum, expected):
    layer = nn.Linear(16, 16)
    convert(layer, backend=backend, keep_ends=False, fast_accum=fast_accum)
    with gpu_matmuls() as calls:
        layer(torch.randn(16, 16, requires_grad=True)).sum().backward()
    assert calls == expected


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "torchao"])
@pytest.mark.parametrize("keep_ends", [True, False])
def test_a_gpu_gives_the_cpus_gradients(backend, keep_ends):
    on_cpu, batch = causal_lm("Qwen2"), padded_batch()
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for model, device in ((on_cpu, "cpu"), (on_gpu, "cuda")):
        convert(model, backend=backend, keep_ends=keep_ends)
        model(**{key: value.to(device) for key, value in batch.items()}).loss.backward()
    assert error([g.cpu() for g in gradients(on_gpu)], gradients(on_cpu)) < 0.1
