"""Running one job in fresh processes, one for each rank on this node.

Lightning's own launcher replays the command line in every rank, which in a sweep replays the whole
sweep. Here the ranks get one job's settings, and die with the process that started them.
"""

# Only devices=auto needs torch before the ranks start.
__lazy_modules__ = ["torch"]

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from types import FrameType

import torch

from fp8lightning.app.errors import OUT_OF_MEMORY_ADVICE, USER_ERROR_STATUS, UserError, require
from fp8lightning.app.libraries import OWN_RANKS, set_library_defaults
from fp8lightning.app.settings import Settings
from fp8lightning.app.signals import STOPPED_STATUS, handling


def launch(settings: Settings) -> None:
    """Run the job to its end. A failure raises `UserError`; a stop request ends a whole sweep."""
    ranks: list[subprocess.Popen[bytes]] = []
    requests: list[int] = []

    def pass_on(number: int, _: FrameType | None) -> None:
        # A second Ctrl-C does not wait for the checkpoint.
        is_impatient = number == signal.SIGINT and bool(requests)
        requests.append(number)
        for rank in ranks:
            rank.send_signal(signal.SIGKILL if is_impatient else signal.SIGTERM)

    set_library_defaults()  # the ranks inherit them
    environments = _rank_environments(settings)
    try:
        with handling([signal.SIGTERM, signal.SIGINT], pass_on):
            for environment in environments:
                ranks.append(_start(settings, environment))
            if requests:  # came while the ranks were starting
                pass_on(signal.SIGTERM, None)
            status = _wait(ranks)
    except BaseException:  # from submitit's signal handler, as the time limit nears
        pass_on(signal.SIGTERM, None)
        _wait(ranks)
        raise
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    if requests or status in (STOPPED_STATUS, -signal.SIGTERM):
        print(f"Stopped. The same command with output_dir resumes {settings.output_dir}.", file=sys.stderr)
        raise SystemExit(STOPPED_STATUS)
    require(
        status != -signal.SIGKILL,
        f"The job was killed, most likely for lack of memory. {OUT_OF_MEMORY_ADVICE}",
    )
    if status:
        how = "" if status == USER_ERROR_STATUS else f" with status {status}"
        raise UserError(f"the job in {settings.output_dir} ended{how}; the cause is above.")


def _rank_environments(settings: Settings) -> list[dict[str, str]]:
    if "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return [{}]  # torchrun or srun has started one of us for each rank
    count, nodes = _device_count(settings), settings.trainer["num_nodes"]
    require(
        nodes == 1 or {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= set(os.environ),
        f"trainer.num_nodes={nodes} needs torchrun, srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK.",
    )
    shared = {OWN_RANKS: "1"}
    if count * nodes == 1:
        return [shared]
    if nodes == 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared |= {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free.getsockname()[1]),
                "NODE_RANK": "0",
            }
    return [shared | {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(count * nodes)} for rank in range(count)]


def _device_count(settings: Settings) -> int:
    devices = settings.trainer["devices"]
    if devices in ("auto", -1):
        return 1 if settings.trainer["accelerator"] == "cpu" else max(1, torch.cuda.device_count())
    count = len(devices) if isinstance(devices, list) else devices
    require(
        isinstance(count, int) and count > 0,
        f"trainer.devices={devices} must be a count, a list of GPU numbers, or auto.",
    )
    return count


def _start(settings: Settings, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    rank = subprocess.Popen(
        # -P: a file in the user's folder must not shadow a library.
        [sys.executable, "-P", "-m", "fp8lightning.app.rank"],
        stdin=subprocess.PIPE,
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    assert rank.stdin is not None
    with suppress(BrokenPipeError):
        pickle.dump(settings, rank.stdin)
        rank.stdin.flush()
    return rank


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The first failure's status, at once, because the other ranks would wait for ever; else 0."""
    while True:
        statuses = [rank.poll() for rank in ranks]
        failures = [status for status in statuses if status not in (None, 0, STOPPED_STATUS)]
        if failures or None not in statuses:
            return (failures or statuses)[0] or 0
        time.sleep(0.05)
