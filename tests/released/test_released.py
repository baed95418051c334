"""What each release wrote must open whole. Add a folder for a new format; never rewrite one.

`decoded.pt` holds one layer's 24-bit weight and both moments, as the release that wrote it read them.
"""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

from fp8lightning import FP8Precision
from fp8lightning.ops.adam import read_moments
from fp8lightning.ops.adam_format import join_weight
from tests.app import program
from tests.models import Task, error, loader, mlp, regression_batches, trainer


@pytest.mark.parametrize("name", ["v1/whole.ckpt", "v1/sharded.ckpt"])
def test_a_released_checkpoint_means_what_it_meant(name):
    path, task = Path(__file__).parent / name, Task(mlp(24, 64, 64, 8))
    run = trainer(FP8Precision(weight_dtype="bf16"), strategy="fp8_fsdp")
    run.fit(task, loader(regression_batches(6)), ckpt_path=path, weights_only=True)  # it has no step left
    weight = task.model[2].weight
    state = run.optimizers[0].state[weight]
    assert run.global_step == state["step"] == 3 and state["rms"].dtype == torch.float8_e4m3fn
    decoded = [join_weight(weight.detach(), state["low_bits"]), *read_moments(state)]
    torch.testing.assert_close(decoded, torch.load(path.with_name("decoded.pt")), rtol=1e-6, atol=0)


def test_a_released_run_trains_on_and_its_token_cache_is_still_the_same_bytes(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = program.losses("run")
    model = ["model.config.hidden_size=16", "model.config.intermediate_size=16"]
    summary = program.run(
        "run", *model, "data.path=corpus.txt", "data.cache_dir=cache", "trainer.max_steps=6"
    )
    assert summary["steps"] == 6 and before.items() < program.losses("run").items()

    # A cache's name depends on where and when its text was saved, so only its content can be compared.
    (cache,) = Path("cache").glob("tokens-v*/")
    now, released = (
        {f.name: f.read_bytes() for f in folder.glob("*.bin")} for folder in (cache, Path("tokens"))
    )
    assert len(now) == 3 and now == released


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_models_that_a_release_pickled_keep_their_settings(release):
    """Each is beside the output that the release computed from it."""
    cases = torch.load(Path(__file__).parent / f"v1/pickled_by_{release}.pt", weights_only=False)
    for name, (migrated, expected) in cases.items():
        for model in (migrated, pickle.loads(pickle.dumps(migrated))):
            output = model(torch.arange(9)[None])
            output = getattr(output, "logits", output)
            output.sum().backward()
            assert error(output, expected) < 1e-5, name

    mistral, native = cases["mistral"][0], cases["native"][0][1].fp8_engine.matrix
    block = mistral.model.layers[0]
    assert block.obstacles() == (None, None) and block.fp8_recompute_mlp and mistral.fp8_head_chunk == 5
    assert block.fp8_qkv.fast_backward and block.fp8_qkv.grad.dtype == torch.float8_e4m3fn
    assert block.fp8_up.input.name == "model.layers.0.mlp.gate_up_proj" and not native.fast_forward


def test_converted_models_that_a_release_pickled_still_train():
    ids = torch.arange(9)
    for model in torch.load(Path(__file__).parent / "v1/pickled_models.pt", weights_only=False):
        embedding, layer = model  # native, then torchao
        output = model(ids)
        output.sum().backward()
        assert 0 < error(output, embedding(ids) @ layer.weight.t() + layer.bias) < 0.1
        assert error(layer.weight.grad, embedding.weight.sum(0).expand(16, 16)) < 0.15
