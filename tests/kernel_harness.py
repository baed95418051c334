"""Running Triton kernels without a GPU.

Inside `simulated_gpu()`, ops take their kernel path on CPU tensors. Each launch is compiled for sm_90
exactly as it would be specialized there, then run in Triton's interpreter.
"""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from fp8lightning.ops import dispatch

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
    wide = torch.from_numpy(np.array(values).reshape(-1).view(source_bits)).view(source).float()
    if target.itemsize == 1:
        wide = wide.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    return wide.to(target).view(torch.uint8).numpy().view(target_bits).reshape(np.shape(values))


class _Hopper:
    """As much of a driver as compiling needs."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return "simulated"

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def simulated_gpu(compile=True, interpret=True):
    """Yields the list of compiled kernels, one for each launch: `kernel.asm["ptx"]` is its code."""
    launched = []
    compile_only = jit.JITFunction.run

    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def run(function, *args, grid, warmup, **kwargs):
        if compile:
            with mock.patch.object(jit, "driver", mock.Mock(active=_Hopper())):
                launched.append(compile_only(function, *args, grid=grid, warmup=True, **kwargs))
        if interpret:
            scope = interpreter._patch_lang(simulated_gpu.__wrapped__)
            try:
                with mock.patch.object(jit.JITFunction, "__call__", call), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # numpy's, about the infinities that tests feed in
                    interpreter.InterpretedFunction(function.fn).run(*args, grid=grid, warmup=False, **kwargs)
            finally:
                scope.restore()

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(jit.JITFunction, "run", run))
        stack.enter_context(mock.patch.object(interpreter, "_convert_float", _convert_like_hopper))
        stack.enter_context(mock.patch.object(dispatch, "_KERNEL_DEVICES", {"cpu"}))
        if not interpret:  # nothing is computed, so there is nothing to compare
            stack.enter_context(mock.patch.object(dispatch, "_checked", mock.MagicMock()))
            dispatch._checked.__contains__.return_value = True
        yield launched


@contextlib.contextmanager
def kernel_device():
    """The device on which kernels run: the GPU if there is one, else the simulated one."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with simulated_gpu():
            yield "cpu"
