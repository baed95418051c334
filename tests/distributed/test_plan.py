"""The planner's bytes are those that real ranks keep and send. `pytest -s` prints both."""

import ctypes
import gc
import runpy
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from fp8lightning import FP8Precision, convert
from fp8lightning.distributed.plan import Planner, Run
from fp8lightning.distributed.wire import FP8
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import Llama, fit, strategy_for, tokens, world
from tests.distributed.traffic import recorded

BF16 = torch.bfloat16
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "plan.py"))
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 3, "vocab_size": 1000}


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


def strategy_of(run):
    options = {"replicas": run.replicas, "offload": run.offload} if run.stage else {}
    return strategy_for(
        run.stage, accumulate_dtype=run.accumulate_dtype, reduce_dtype=run.reduce_dtype, **options
    )


def planned(run, dtype, **sizes):
    with torch.device("meta"):
        model = Llama(**sizes)
    convert(model, weight_dtype=dtype)
    return Planner(model).plan(run)


def kept_in_the_second_step(run, dtype):
    start, model, kept = heap_bytes(), Llama(**SIZES), []
    model.on_train_batch_end = lambda _, __, index: kept.append(heap_bytes() - start) if index == 2 else None
    plugin = FP8Precision(weight_dtype=dtype, compute_dtype=torch.bfloat16 if dtype == BF16 else None)
    fit(model, strategy_of(run), steps=2, accumulate=run.micro_batches, plugins=[plugin], max_steps=2)
    return kept[0]


def measure_kept(runs):
    gc.freeze()  # the imports, which would slow every collection
    for run, dtype in {dtype: (run, dtype) for run, dtype in runs}.values():
        kept_in_the_second_step(run, dtype)  # fills the libraries' own caches
    return [kept_in_the_second_step(run, dtype) for run, dtype in runs]


def runs_on(ranks):
    fp32, lean = torch.float32, {"accumulate_dtype": BF16, "reduce_dtype": FP8}
    choices = {
        1: [(3, {}, fp32), (3, lean, BF16)],
        2: [(0, {}, BF16), (1, {}, fp32), (2, {}, fp32), (3, {}, fp32)],
        4: [(1, lean, BF16), (3, {"replicas": 2, "offload": True}, fp32), (3, {}, fp32)],
    }
    return [
        (Run(ranks, stage, micro_batches=2, **options), dtype) for stage, options, dtype in choices[ranks]
    ]


@needs_glibc
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_keep_the_planned_bytes(ranks):
    runs = runs_on(ranks)
    for (run, dtype), measured in zip(runs, on_ranks(ranks, measure_kept, runs)[0], strict=True):
        plan = planned(run, dtype, **SIZES)
        print(f"KEPT {run} {dtype}: planned {plan.kept + plan.host}, measured {measured}")
        assert -1e5 < measured - (plan.kept + plan.host) < 1.5e6, run  # Python's objects are on the heap too


def measure_sent(runs):
    return [
        recorded(
            Llama(),
            strategy_of(run),
            accumulate=run.micro_batches,
            plugins=[FP8Precision(weight_dtype=dtype)],
        ).sent_bytes()
        for run, dtype in runs
    ]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ranks_send_the_planned_bytes(ranks):
    runs = runs_on(ranks)
    for (run, dtype), measured in zip(runs, on_ranks(ranks, measure_sent, runs)[0], strict=True):
        plan = planned(run, dtype)
        print(f"SENT {run} {dtype}: planned {plan.gather_sent + plan.reduce_sent}, measured {measured}")
        assert measured == pytest.approx(plan.gather_sent + plan.reduce_sent, rel=0.01), run


def saved_bytes(layers, dtype):
    model, storages = Llama(num_hidden_layers=layers), {}

    def note(tensor):
        if tensor.ndim and not isinstance(tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    context = convert(model, weight_dtype=dtype, compute_dtype=BF16).forward_context()
    with context, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.loss(tokens(1)[0][:, :4])
    return sum(storage.nbytes() for storage in storages.values()), model.model.config


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_fused_block_saves_the_planned_activations(dtype):
    (one, _), (two, config) = saved_bytes(1, dtype), saved_bytes(2, dtype)
    assert (two - one) / 48 == pytest.approx(
        SCRIPT["block_bytes_per_token"](config, dtype.itemsize), rel=0.03
    )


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


def test_the_script_says_what_fits(capsys, tmp_path):
    def table(*arguments):
        SCRIPT["main"](arguments)
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
        return [dict(zip(header, row, strict=True)) for row in rows]

    rows = table("llama-8b", "--gpus", "8", "--link-gbps", "8")
    assert [(row["Stage"], row["Fits"]) for row in rows[::3]] == [("DDP", "no"), ("3", "yes")]
    assert float(rows[0]["Link s"]) == pytest.approx(2 * 7 / 8 * 4 * 8.03, rel=0.01)
    Llama().model.config.save_pretrained(tmp_path)
    assert table(str(tmp_path), "--gpus", "1", "--stages", "3", "--offload")[0]["Sent GB"] == "0.0"
    with pytest.raises(SystemExit):
        table("llama-8b", "--gpus", "12", "--shards", "8")
    assert "does not divide" in capsys.readouterr().err
