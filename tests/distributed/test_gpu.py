"""Streams, pinned memory and NCCL, which only a GPU has.

Each check also runs once on CPU ranks that are started in the same way, so that a GPU finds it in order.
"""

import os
from itertools import product

import pytest
import torch

from fp8lightning import FP8Precision
from fp8lightning.distributed.reduction import FP8
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import (
    STAGES,
    Llama,
    Toy,
    assert_same,
    fit,
    loader,
    strategy_for,
    trained,
    trainer_for,
    update_error,
    weights,
)

OPTIONS = {"accumulate": 2, "gradient_clip_val": 0.5}
DTYPES = [
    (torch.float32, torch.float32, 1e-4),
    (torch.float16, torch.float16, 3e-3),
    (torch.bfloat16, FP8, 0.08),
]


@pytest.fixture(
    params=[("cpu", 2), *(pytest.param(("cuda", ranks), marks=pytest.mark.gpu) for ranks in (1, 2))],
    ids=lambda param: "{}-{}".format(*param),
)
def run(request):
    """Calls `check(accelerator, *args)` on each rank."""
    accelerator, ranks = request.param
    if accelerator == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    backend = "nccl" if accelerator == "cuda" else "gloo"
    return lambda check, *args: on_ranks(ranks, check, accelerator, *args, backend=backend, spawn=True)


def test_gpu_ranks_inherit_no_imports_and_forked_ranks_see_no_gpu():
    probe = "'lightning' in __import__('sys').modules, __import__('os').environ.get('CUDA_VISIBLE_DEVICES')"
    assert on_ranks(1, eval, probe) == [(True, "")]
    assert on_ranks(1, eval, probe, spawn=True) == [(False, os.environ.get("CUDA_VISIBLE_DEVICES"))]


def check_updates(accelerator, wanted, start):
    for stage, offload, (accumulate, reduce, allowed) in product(STAGES, (False, True), DTYPES):
        options = {"offload": offload} if stage else {}
        strategy = strategy_for(stage, accumulate_dtype=accumulate, reduce_dtype=reduce, **options)
        error = update_error(trained(Toy(), strategy, accelerator=accelerator, **OPTIONS), wanted, start)
        assert error < allowed, (stage, offload, accumulate, error)


def test_every_stage_gives_the_cpus_update(run):
    run(check_updates, trained(Toy(), gradient_clip_val=0.5), weights(Toy()))


def check_offload_and_resuming(accelerator, folder):
    results = []
    for offload in (False, True):
        model, path = Llama(), folder / f"{offload}.ckpt"
        plugins = [FP8Precision(weight_dtype=torch.bfloat16)]
        trainer = fit(
            model, strategy_for(3, offload=offload), plugins=plugins, accelerator=accelerator, **OPTIONS
        )
        trainer.save_checkpoint(path)
        results.append(weights(model))

        loaded, plugins = Llama(seed=1), [FP8Precision(weight_dtype=torch.bfloat16)]
        trainer = trainer_for(
            strategy_for(2, offload=offload), accelerator=accelerator, plugins=plugins, max_epochs=2
        )
        trainer.validate(loaded, loader(1), ckpt_path=path, verbose=False)
        assert_same(weights(loaded), results[-1])
        trainer.fit(loaded, loader(1), ckpt_path=path)
        assert trainer.global_step == 4
    assert update_error(*results, weights(Llama().bfloat16())) < 0.05


def test_offloaded_fp8_adam_matches_and_resumes(run, tmp_path):
    run(check_offload_and_resuming, tmp_path)
