"""Running the GPU's path without a GPU.

Inside `simulated_gpu()`, ops run their kernels on CPU tensors. Each Triton launch is compiled exactly as it
would be for the card, then run in Triton's interpreter. FP8 matmuls go to a stand-in with cuBLASLt's rules.
"""

import contextlib
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from fp8lightning.ops.dispatch import KernelTarget, targeting
from fp8lightning.ops.fp8 import E5M2
from fp8lightning.ops.launch import Launcher

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.language import core  # noqa: E402, F401  (the interpreter patches the modules it sees here)
from triton.runtime import interpreter, jit  # noqa: E402

_FLOATS = {
    tl.float32: (torch.float32, np.int32),
    tl.float16: (torch.float16, np.int16),
    tl.bfloat16: (torch.bfloat16, np.int16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.int8),
    tl.float8e5: (torch.float8_e5m2, np.int8),
}


def _convert_like_hopper(values, source, target, rounding_mode):
    """The interpreter misrounds narrow floats. Hopper rounds to even, and saturates FP8 but keeps NaN."""
    (source, source_bits), (target, target_bits) = _FLOATS[source], _FLOATS[target]
    exact = torch.from_numpy(np.array(values).reshape(-1).view(source_bits)).view(source).float()
    if target.itemsize == 1:
        exact = exact.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    return exact.to(target).view(torch.uint8).numpy().view(target_bits).reshape(np.shape(values))


class _Driver:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"simulated sm_{self.capability}"

    def get_current_stream(self, device):
        return 0


def _interpret(kernel, grid, args):
    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    scope = interpreter._patch_lang(_interpret)
    try:
        with (
            mock.patch.object(jit.JITFunction, "__call__", call),
            mock.patch.object(interpreter, "_convert_float", _convert_like_hopper),
            warnings.catch_warnings(action="ignore"),  # numpy's, about the infinities that tests feed in
        ):
            interpreter.InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=False)
    finally:
        scope.restore()


@contextlib.contextmanager
def simulated_gpu(compile=True, interpret=True, checks=True, capability=90):
    """Yields the list of compiled kernels, one for each launch: `kernel.asm["ptx"]` is its code."""
    launched = []

    class Simulated(Launcher):
        def __call__(self, name, kernel, grid, warps, *args, idle=False):
            if compile:
                with mock.patch.object(jit, "driver", mock.Mock(active=_Driver(capability))):
                    launched.append(self.compile(kernel, warps, args))
                # On a GPU the first binary would serve, so the op's variant must leave no choice.
                assert self._binaries.setdefault(name, launched[-1]) is launched[-1], name
            if interpret:
                _interpret(kernel, grid, args)

        def stream(self):
            return 0

    with targeting(KernelTarget("cpu", Simulated, checks=checks and interpret)), simulated_cublas():
        yield launched


@contextlib.contextmanager
def simulated_cublas():
    """Yields each FP8 matmul's `use_fast_accum`."""
    calls = []

    def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
        with FakeTensorMode():
            operands = a, b, scale_a, scale_b
            fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in operands]
            torch.ops.aten._scaled_mm.default(*fakes, None, None, out_dtype)
        assert a.is_contiguous() and b.t().is_contiguous() and not a.dtype == b.dtype == E5M2
        assert all(t.data_ptr() % 16 == 0 for t in (*operands, bias) if t is not None)
        assert bias is None or (bias.dtype == out_dtype != torch.float32 and len(bias) == b.shape[1])
        calls.append(use_fast_accum)
        with torch.autocast("cpu", enabled=False):
            return ((a.float() @ b.float()) * (scale_a * scale_b) + (0 if bias is None else bias)).to(
                out_dtype
            )

    def public(a, b, scale_a, kind_a, scale_b, kind_b, *, bias=None, output_dtype, use_fast_accum):
        assert kind_a == kind_b == F.ScalingType.TensorWise and scale_a.shape == scale_b.shape == ()
        return scaled_mm(a, b, scale_a, scale_b, bias, None, output_dtype, use_fast_accum)

    def addmm(total, *operands, use_fast_accum):
        product = public(*operands, output_dtype=torch.float32, use_fast_accum=use_fast_accum)
        assert total.is_contiguous() and total.data_ptr() % 16 == 0 and total.shape == product.shape
        return (product + total).to(total.dtype)

    def addmm_(total, *operands, use_fast_accum):
        return total.copy_(addmm(total, *operands, use_fast_accum=use_fast_accum))

    with (
        mock.patch.object(torch, "_scaled_mm", scaled_mm),
        mock.patch.multiple(F, create=True, scaled_mm=public, scaled_addmm=addmm, scaled_addmm_=addmm_),
    ):
        yield calls


@contextlib.contextmanager
def kernel_device(**simulation):
    """The device on which kernels run, none of them checked yet: the GPU, or else the simulated one."""
    if torch.cuda.is_available():
        with targeting(KernelTarget()):
            yield "cuda"
    else:
        with simulated_gpu(**simulation):
            yield "cpu"


def machine_code(kernel):
    """A compiled kernel's instructions, its registers, and the bytes of stack that it spills to."""
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([cuobjdump, "-sass", "-res-usage", file.name], text=True)
    instructions = re.findall(r"^\s+/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(?!NOP)([A-Z][\w.]+)", sass, re.MULTILINE)
    return instructions, *map(int, re.search(r"REG:(\d+) STACK:(\d+)", sass).groups())
