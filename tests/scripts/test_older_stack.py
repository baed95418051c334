import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

_PROGRAM = """
import subprocess, sys, sitecustomize
assert "torch" not in sys.modules
subprocess.run([sys.executable, "-c", "from sitecustomize import _COMPLETIONS"], cwd="tests", check=True)

import torch, torch.nn.functional as F
is_torchs_own = F.scaled_addmm.__module__ == F.__name__
assert is_torchs_own == hasattr(torch, "_scaled_addmm")
if is_torchs_own:
    del F.scaled_addmm, F.scaled_addmm_
    sitecustomize._complete_functional(F)

from fp8lightning.ops.dispatch import KernelTarget, targeting
from fp8lightning.ops.fp8 import E4M3, FP8Tensor
from fp8lightning.ops.matmul import scaled_matmul_add
from tests.kernel_harness import simulated_cublas

equivalents, half = (F.scaled_addmm, F.scaled_addmm_), torch.tensor(0.5)
a = FP8Tensor(torch.ones(16, 32).to(E4M3), half, None, half)
with simulated_cublas(), targeting(KernelTarget("cpu")):
    F.scaled_addmm, F.scaled_addmm_ = equivalents
    for dtype in (torch.bfloat16, torch.float32):
        for in_place in (False, True):
            total = torch.ones(16, 16, dtype=dtype)
            result = scaled_matmul_add(total, a, a, False, in_place)
            assert result.dtype == dtype and result.eq(9).all() and total.eq(9 if in_place else 1).all()
"""


def test_the_equivalents_pass_the_first_use_check_and_reach_subprocesses():
    path = os.pathsep.join([".", "scripts/older_stack"])
    subprocess.run(
        [sys.executable, "-c", _PROGRAM], cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, check=True
    )
