"""train.py plan. tests/distributed/test_plan.py compares it with real ranks."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist
from transformers import GPT2Config

from fp8lightning.app import plan as command
from fp8lightning.app.errors import UserError
from fp8lightning.app.plan import plan
from fp8lightning.app.planning import step
from tests.app.program import TRAIN_PY, execute

MODEL = ["model=llama_125m", "model.config.num_hidden_layers=2", "data.seq_len=512"]
PARAMETERS = 52_694_784


def test_the_command_says_what_fits_and_writes_nothing():
    text = execute([*TRAIN_PY, "plan", *MODEL, "trainer.devices=8", "--memory-gib=2"])
    assert f"{PARAMETERS:,} parameters on 8 GPUs" in text and "Estimated step" in text
    assert "Does not fit" in text and "Lower data.micro_batch_size" in text
    assert {path.name for path in Path().iterdir()} <= {"cache"}  # matplotlib's


def test_json_has_every_kernel(capsys):
    command.main([*MODEL, "trainer.devices=4", "--json", "--link-gbps=8"])
    result = json.loads(capsys.readouterr().out)
    assert result["fits"] and not dist.is_initialized()
    assert sum(result["launches_by_kernel"].values()) == result["launches"]
    assert sum(result["gb_by_kernel"].values()) == pytest.approx(result["gb_outside_matmuls"])
    assert any(name.startswith("triton") for name in result["gb_by_kernel"])
    assert result["sent_gb"] == pytest.approx(2 * 3 / 4 * 4 * PARAMETERS / 1e9, rel=1e-3)
    assert result["estimate"]["link_ms"] == pytest.approx(1e3 * result["sent_gb"])


@pytest.mark.parametrize(
    "overrides",
    [
        "data.batch_size=12",
        "data.batch_size=9 model.recompute=true",
        "data.batch_size=20 trainer.devices=2 strategy=fsdp",
        "data.batch_size=20 trainer.devices=2 strategy=zero1",
        "data.batch_size=18 trainer.devices=2 strategy=ddp",
    ],
)
def test_a_few_micro_batches_give_the_count_of_all(overrides, monkeypatch):
    words = [*MODEL, "data.micro_batch_size=2", *overrides.split()]
    quick = plan(words)
    monkeypatch.setattr(step, "_distinct", lambda batches: (batches, [1] * len(batches)))
    full = plan(words)
    for key in ("launches_by_kernel", "tflop", "sent_gb"):
        assert quick[key] == full[key]
    assert quick["gb_by_kernel"] == pytest.approx(full["gb_by_kernel"], abs=1e-4)
    assert quick["peak_gib"] == pytest.approx(full["peak_gib"], rel=1e-4)


def test_matmuls_take_six_flops_for_each_weight_and_token():
    result = plan([*MODEL, "precision=bf16"])
    assert result["tflop"]["bf16"] == pytest.approx(6 * PARAMETERS * result["tokens"] / 1e12, rel=1e-3)


def test_the_h100_s_measurement_of_bf16_is_reproduced():
    batch = ["data.seq_len=2048", "data.micro_batch_size=4", "data.batch_size=32"]
    assert plan(["model=llama_1b", "precision=bf16", *batch])["peak_gib"] == pytest.approx(48.45, rel=0.01)


def test_recomputing_trades_flops_for_memory():
    words = [*MODEL, "model.config.vocab_size=512"]
    plain, recomputed = plan(words), plan([*words, "model.recompute=true"])
    assert recomputed["peak_gib"] < plain["peak_gib"]
    assert 1.1 < recomputed["tflop"]["fp8"] / plain["tflop"]["fp8"] < 1.34


def test_offload_moves_sums_and_state_to_the_host():
    words = [*MODEL, "strategy=fsdp", "data.micro_batch_size=8"]
    plain, offloaded = plan(words), plan([*words, "strategy.offload=true"])
    assert plain["host_gib"] == 0
    assert offloaded["host_gib"] * 2**30 == pytest.approx((4 + 3.09) * PARAMETERS, rel=0.01)
    assert plain["kept_gib"] - offloaded["kept_gib"] == pytest.approx(offloaded["host_gib"], rel=0.01)


def test_a_model_that_is_too_large_to_build_does_not_fit():
    words = ["model=llama_8b", "data.seq_len=16", "data.batch_size=64", "trainer.devices=64", "strategy=fsdp"]
    built, on_meta = plan(words, memory_gib=16), plan([*words, "model.meta_init=true"], memory_gib=16)
    assert built["peak_gib"] == pytest.approx(on_meta["peak_gib"], rel=1e-3)
    assert on_meta["fits"] and not built["fits"]


def test_a_pretrained_model_needs_its_config_alone(tmp_path):
    GPT2Config(n_layer=1).save_pretrained(tmp_path / "model")
    result = plan(["recipe=lora", f"model={tmp_path / 'model'}"])
    assert result["micro_batches"] == 4 and result["tflop"]["attention"] > 0


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "mixtral"])
def test_other_families_are_counted(family):
    assert plan([*MODEL, f"model.config.model_type={family}"])["tflop"]["fp8"] > 0


def test_one_job_of_a_sweep_can_be_planned():
    assert plan(["recipe=sweep_zero", "strategy=zero1"])["ranks"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("precision=fp8_torchao", "only the native back end"),
        ("trainer.devices=auto", "such as trainer.devices=8"),
        ("trainer.devices=3 strategy=hsdp", "replicas=2 does not divide"),
        ("strategy=fsdp strategy.offload=true optimizer=sgd", "without FP8 Adam state"),
        ("recipe=sweep_zero", "Add one of strategy=ddp,zero1"),
        ("data.seq_lem=8", "seq_lem"),
        ("--memory-gib=0", "above 0"),
        ("--link-gbps=nan", "above 0"),
    ],
)
def test_what_cannot_be_counted_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        command.main(words.split())
    assert not dist.is_initialized()
