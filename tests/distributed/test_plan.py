"""The bytes of `train.py plan` are those that real ranks keep and send. `pytest -s` prints both."""

import ctypes
import gc
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from fp8lightning import FP8Precision
from fp8lightning.app.plan import plan
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import Llama, fit, strategy_for, world
from tests.distributed.traffic import recorded

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 3, "vocab_size": 1000}


class Run(NamedTuple):
    stage: int  # 0 is DDP
    dtype: str  # of the weights
    options: dict  # of the strategy


LEAN = {"accumulate_dtype": "bf16", "reduce_dtype": "fp8"}
RUNS = {
    1: [Run(3, "fp32", {}), Run(3, "bf16", LEAN)],
    2: [Run(0, "bf16", {}), Run(1, "fp32", {}), Run(2, "fp32", {}), Run(3, "fp32", {})],
    4: [Run(1, "bf16", LEAN), Run(3, "fp32", {"replicas": 2, "offload": True}), Run(3, "fp32", {})],
}
MICRO_BATCHES = 2


class _HeapCounters(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
needs_glibc = pytest.mark.skipif(mallinfo2 is None, reason="reads the heap's size from glibc 2.33 or later")


def wait_for_gloo():
    """A gloo thread wakes the caller of a collective first, and drops that collective's buffers after.

    On a busy machine it can still hold them long after the caller has moved on.
    """
    while True:
        time.sleep(0.01)  # it needs the GIL to drop a tensor
        states = []
        for thread in Path("/proc/self/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
                name, _, rest = (thread / "stat").read_text().rpartition(") ")
                states += [rest[0]] if "gloo_runloop" in name else []
        if "R" not in states:
            return


def heap_bytes():
    """All that the process has allocated and not freed, whether or not Python can see it."""
    wait_for_gloo()
    gc.collect()
    mallinfo2.restype = _HeapCounters
    counters = mallinfo2().counters
    return counters[4] + counters[7]  # hblkhd and uordblks


def planned(run, ranks):
    return plan(
        [
            *(f"model.config.{key}={size}" for key, size in (SIZES | {"num_key_value_heads": 2}).items()),
            *([f"strategy.stage={run.stage}", "strategy=fsdp"] if run.stage else ["strategy=ddp"]),
            *(f"strategy.{key}={value}" for key, value in run.options.items()),
            f"precision.weight_dtype={run.dtype}",
            f"trainer.devices={ranks}",
            f"trainer.accumulate_grad_batches={MICRO_BATCHES}",
        ]
    )


def set_up(run):
    plugin = FP8Precision(weight_dtype=run.dtype, cache_weights=True)  # as train.py has it
    options = {"accumulate": MICRO_BATCHES, "plugins": [plugin]}
    return Llama(**SIZES), strategy_for(run.stage, **run.options), options


def kept_in_the_second_step(run):
    start, kept = heap_bytes(), []
    model, strategy, options = set_up(run)
    model.on_train_batch_end = lambda _, __, index: kept.append(heap_bytes() - start) if index == 2 else None
    fit(model, strategy, steps=2, max_steps=2, **options)
    return kept[0]


def measure_kept(runs):
    gc.freeze()  # the imports, which would slow every collection
    for run in {run.dtype: run for run in runs}.values():
        kept_in_the_second_step(run)  # fills the libraries' own caches
    return [kept_in_the_second_step(run) for run in runs]


@needs_glibc
@pytest.mark.parametrize("ranks", RUNS)
def test_ranks_keep_the_planned_bytes(ranks):
    for run, measured in zip(RUNS[ranks], on_ranks(ranks, measure_kept, RUNS[ranks])[0], strict=True):
        result = planned(run, ranks)
        kept = (result["kept_gib"] + result["host_gib"]) * 2**30
        print(f"KEPT on {ranks}, {run}: planned {kept:.0f}, measured {measured}")
        assert -1e5 < measured - kept < 1.5e6, run  # Python's objects are on the heap too


def measure_sent(runs):
    return [
        recorded(model, strategy, **options).sent_bytes() for model, strategy, options in map(set_up, runs)
    ]


@pytest.mark.parametrize("ranks", RUNS)
def test_ranks_send_the_planned_bytes(ranks):
    for run, measured in zip(RUNS[ranks], on_ranks(ranks, measure_sent, RUNS[ranks])[0], strict=True):
        sent = planned(run, ranks)["sent_gb"] * 1e9
        print(f"SENT on {ranks}, {run}: planned {sent:.0f}, measured {measured:.0f}")
        assert measured == pytest.approx(sent, rel=1e-3), run


def heap_between_blocks():
    """The heap after each block's forward pass. The blocks are larger than their activations."""
    gc.freeze()
    model, heap = Llama(**SIZES | {"num_hidden_layers": 5}), []

    def note(_, args, output):
        heap.append(heap_bytes())

    model.on_train_batch_start = lambda *_: heap.clear()
    for block in model.model.model.layers:
        block.register_forward_hook(note)
    fit(model, strategy_for(3), steps=2, plugins=[FP8Precision()])
    return heap, sum(param.numel() for param in block.parameters()) / world()


@needs_glibc
def test_stage_3_keeps_nothing_whole_between_blocks():
    heap, shard_elements = on_ranks(2, heap_between_blocks)[0]
    # Even one FP8 copy of each block's weights would add two bytes for each element of a shard.
    assert len(heap) == 5 and (heap[-1] - heap[1]) / 3 < 2 * shard_elements
