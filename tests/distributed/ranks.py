"""Running a function on real ranks.

CPU ranks are forked from a server that has done the slow imports once. Those imports initialise CUDA where
they find it, and CUDA does not survive a fork. So the server sees no GPU, and GPU ranks are new interpreters.
"""

import logging
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PRELOADED = [
    "torch._dynamo",
    "lightning.pytorch",
    "transformers.models.llama.modeling_llama",
    "fp8lightning.plugins.precision",
    "fp8lightning.plugins.fsdp",
    "fp8lightning.backends.native",
    "omegaconf",
    "pytest",
]


class RankFailedError(AssertionError):
    pass


def server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("CUDA_VISIBLE_DEVICES", "")
        forkserver.ensure_running()
    return context


def on_ranks(ranks, function, *args, backend="gloo", spawn=False, **kwargs):
    """Each rank's result of a module-level function. If a rank fails, the others are killed."""
    context = multiprocessing.get_context("spawn") if spawn or backend == "nccl" else server()
    # The server has the environment of the test that started it, and a token cache belongs to one test.
    cache = {name: os.environ[name] for name in ["XDG_CACHE_HOME"] if name in os.environ}
    with tempfile.TemporaryDirectory() as folder:
        job = pickle.dumps((function, args, kwargs))
        processes = [
            context.Process(target=_run_rank, args=(rank, ranks, backend, Path(folder), job, cache))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            while (running := [p for p in processes if p.is_alive()]) and not any(
                p.exitcode for p in processes
            ):
                wait([process.sentinel for process in running])
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if any(codes):
            errors = "\n".join(file.read_text() for file in sorted(Path(folder).glob("*.error")))
            raise RankFailedError(f"exit codes {codes}\n{errors}")
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(ranks)]


def _run_rank(rank, ranks, backend, folder, job, cache):
    os.environ.update(cache)
    os.environ.update(LOCAL_RANK=str(rank))  # tells Lightning that the processes exist
    os.chdir(folder)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="fp8lightning")
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=5)
        )
        function, args, kwargs = pickle.loads(job)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc(limit=-6)}")
        os._exit(1)
    os._exit(0)
