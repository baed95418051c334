"""Streams, pinned memory and NCCL, which no CPU run touches."""

from itertools import product

import pytest
import torch

from fp8lightning import FP8Precision
from fp8lightning.distributed.wire import FP8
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

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "accumulate": 2, "gradient_clip_val": 0.5}
DTYPES = [
    (torch.float32, torch.float32, 1e-4),
    (torch.float16, torch.float16, 3e-3),
    (torch.bfloat16, FP8, 0.08),
]


@pytest.fixture(params=[1, 2])
def ranks(request):
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return request.param


def check_updates(wanted, start):
    for stage, offload, (accumulate, reduce, allowed) in product(STAGES, (False, True), DTYPES):
        options = {"offload": offload} if stage else {}
        strategy = strategy_for(stage, accumulate_dtype=accumulate, reduce_dtype=reduce, **options)
        error = update_error(trained(Toy(), strategy, **CUDA), wanted, start)
        assert error < allowed, (stage, offload, accumulate, error)


def test_every_stage_gives_the_cpus_update(ranks):
    on_ranks(ranks, check_updates, trained(Toy(), gradient_clip_val=0.5), weights(Toy()), backend="nccl")


def check_offload_and_resuming(folder):
    results = []
    for offload in (False, True):
        model, path = Llama(), folder / f"{offload}.ckpt"
        plugins = [FP8Precision(weight_dtype=torch.bfloat16)]
        trainer = fit(model, strategy_for(3, offload=offload), plugins=plugins, **CUDA)
        trainer.save_checkpoint(path)
        results.append(weights(model))

        loaded, plugins = Llama(seed=1), [FP8Precision(weight_dtype=torch.bfloat16)]
        trainer = trainer_for(
            strategy_for(2, offload=offload), accelerator="cuda", plugins=plugins, max_epochs=2
        )
        trainer.validate(loaded, loader(1), ckpt_path=path, verbose=False)
        assert_same(weights(loaded), results[-1])
        trainer.fit(loaded, loader(1), ckpt_path=path)
        assert trainer.global_step == 4
    assert update_error(*results, weights(Llama().bfloat16())) < 0.05


def test_offloaded_fp8_adam_matches_and_resumes(ranks, tmp_path):
    on_ranks(ranks, check_offload_and_resuming, tmp_path, backend="nccl")
