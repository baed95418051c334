import os
import sys

# Two test workers share two cores; subprocesses inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A pool of compile workers would compete with the tests for those cores.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# As pyproject.toml's filterwarnings, for the programs that tests start.
os.environ.setdefault(
    "PYTHONWARNINGS", "error::DeprecationWarning:/fp8lightning/,error::FutureWarning:/fp8lightning/"
)

import pytest
import torch

from fp8lightning.app.libraries import set_library_defaults

set_library_defaults()


def pytest_runtest_setup(item):
    has_fp8_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    if item.get_closest_marker("gpu") and not has_fp8_gpu:
        pytest.skip("needs a GPU with FP8 matmuls")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _private_environment():
    """Lightning and W&B leave ranks and the address of a service in the environment."""
    before = dict(os.environ)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    os.environ.clear()
    os.environ.update(before)
