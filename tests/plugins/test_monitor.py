import csv
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from fp8lightning import FP8FSDPStrategy, FP8Monitor, FP8Precision, convert
from fp8lightning.ops import observers
from fp8lightning.ops.fp8 import E4M3
from fp8lightning.ops.observers import is_observed, observing
from fp8lightning.ops.quantizer import Quantizer
from fp8lightning.plugins import cast_health, throughput
from tests.app.program import wandb_records
from tests.distributed.ranks import on_ranks
from tests.models import causal_lm, padded_batch

ODD_NAME = r"$\oops{$"  # not valid as matplotlib's maths


class Clock:
    """Time that passes only when the module says so."""

    now = 0.0

    @classmethod
    def perf_counter(cls):
        return cls.now


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
        self.layers.add_module(ODD_NAME, nn.Linear(32, 16))
        self.losses = []

    def training_step(self, batch, batch_idx):
        Clock.now += 0.5 if self.global_step else 100.0
        loss = self.layers(batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        Clock.now += 1000.0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def batches(count, rows=8):
    return list(torch.randn(count, rows, 32, generator=torch.Generator().manual_seed(1)))


def fit(monitor, data, module=None, fp8=True, backend="native", **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "limit_val_batches": 0} | options
    plugins = [FP8Precision(backend, keep_ends=False)] if fp8 else None
    trainer = Trainer(callbacks=[monitor], plugins=plugins, **quiet, **settings)
    trainer.fit(module or Net(), DataLoader(data, batch_size=None), DataLoader(data[:1], batch_size=None))
    return trainer


def logged(logger, key):
    with Path(logger.log_dir, "metrics.csv").open(newline="") as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


@pytest.fixture(autouse=True)
def _own_folder_and_clock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(throughput, "time", Clock)


@pytest.mark.parametrize("fp8", [False, True])
def test_throughput_leaves_out_the_first_step_and_validation(tmp_path, fp8):
    monitor, module, logger = FP8Monitor(3, peak_flops=1e6), Net(), CSVLogger(tmp_path)
    validating = {"val_check_interval": 4, "limit_val_batches": 1}
    fit(monitor, data := batches(14), module, fp8, accumulate_grad_batches=2, logger=logger, **validating)
    assert logged(logger, "throughput/tokens_per_s") == {1: 16 / 200, 3: 16, 6: 16, 7: 16}
    assert monitor.tokens_per_s == 16
    flops = 16 * 6 * (32 * 32 + 32 * 16)
    assert logged(logger, "throughput/model_tflops")[6] == pytest.approx(flops / 1e12)
    assert logged(logger, "throughput/mfu")[6] == pytest.approx(flops / 1e6)
    assert logged(logger, "health/loss")[6] == pytest.approx(sum(module.losses[6:12]) / 6)
    assert logged(logger, "memory/peak_bytes")[7] == monitor.peak_memory_bytes > 10**8

    plain = Net()
    plain.layers(torch.cat(data[10:12])).square().mean().backward()
    norm = nn.utils.get_total_norm([param.grad for param in plain.parameters()])
    assert logged(logger, "health/grad_norm")[6] == pytest.approx(norm.item(), rel=0.05 if fp8 else 1e-5)


def test_skipped_steps_and_non_finite_layers_show(tmp_path):
    data = batches(4)
    data[3][0, 0] = torch.nan
    trainer = fit(FP8Monitor(1, layers_every_n_steps=4), data)
    assert trainer.callback_metrics["health/skipped_steps"] == 1
    assert trainer.callback_metrics["fp8/min_snr_db"].isnan()
    assert (tmp_path / "fp8_layers.png").exists()


def test_layer_statistics_are_those_of_the_real_casts(tmp_path):
    data = batches(8)
    data[6][0, 0], data[6][1:3], data[6][3] = 256.0, 1e-5, 0.0
    monitor, logger = FP8Monitor(100, layers_every_n_steps=2), CSVLogger(tmp_path)
    fit(monitor, data, accumulate_grad_batches=2, logger=logger)
    rows = {(row.layer, row.role): row for row in monitor.layers}
    assert set(rows) == {(f"layers.{name}", role) for name in ("0", ODD_NAME) for role in cast_health.ROLES}
    noise = data[6].to(E4M3).float() - data[6]  # an amax of 256 has the scale 1
    snr_db = 20 * math.log10(data[6].norm() / noise.norm())
    lost = ((data[6] != 0) & (data[6].abs() <= 2**-10)).sum().item() / (7 * 32)
    assert rows["layers.0", "input"][2:] == pytest.approx((256, lost, snr_db)) and lost >= 2 / 7
    assert list(logged(logger, "fp8_snr_db/layers.0/weight")) == [2, 4]
    assert (tmp_path / "fp8_layers.png").read_bytes().startswith(b"\x89PNG")


def test_torchao_gets_layer_statistics_too(tmp_path):
    data, monitor = batches(2), FP8Monitor(layers_every_n_steps=2)
    data[1][0, 0], data[1][1:3] = 448.0, 1e-5
    fit(monitor, data, backend="torchao")
    assert len(monitor.layers) == 6 and (tmp_path / "fp8_layers.png").exists()
    lost = (data[1].abs() <= 2**-10).float().mean().item()
    assert monitor.layers[0][:4] == ("layers.0", "input", 448, pytest.approx(lost))


@pytest.mark.parametrize(
    "options", [{}, {"backend": "torchao"}, {"backend": "torchao", "scaling": "rowwise"}]
)
def test_large_matrices_are_watched_in_pieces_with_the_same_result(monkeypatch, options):
    model, batch, results = causal_lm(num_hidden_layers=1), padded_batch(), []
    convert(model, keep_ends=False, **options)
    for most in (10**6, 700):
        monkeypatch.setattr(observers, "_PIECE", most)
        sizes = []
        with (
            observing(recorder := cast_health.CastRecorder()),
            observing(lambda _, x, y, to=sizes: to.append(x.numel())),
        ):
            model(**batch).loss.backward()
        results.append(cast_health.summarize([recorder.sums()]))
    assert max(sizes) <= 700 and len(results[0]) >= 15
    for whole, pieced in zip(*results, strict=True):
        assert pieced[:2] == whole[:2] and pieced[2:] == pytest.approx(whole[2:], rel=1e-5)


def test_casts_are_watched_in_one_micro_batch_of_a_due_step_only():
    class Watching(Net):
        def training_step(self, batch, batch_idx):
            watched.extend([batch_idx] if is_observed() else [])
            assert batch_idx < 298, "the end"
            return super().training_step(batch, batch_idx)

    watched = []
    monitor = FP8Monitor(layers_every_n_steps=150)
    with pytest.raises(AssertionError, match="the end"):
        fit(monitor, batches(300, rows=1), Watching(), fp8=False, accumulate_grad_batches=2)
    assert watched == [198, 298] and not is_observed()


def test_manual_optimization_with_two_optimizers():
    class Manual(Net):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.layers[index].parameters(), lr=0.0) for index in (0, 2)]

    module, monitor = Manual(), FP8Monitor(3, layers_every_n_steps=5)
    module.automatic_optimization = False
    fit(monitor, batches(4), module)
    assert monitor.tokens_per_s == 16 and len(monitor.layers) == 6


def test_wandb_gets_a_table_and_a_chart(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    try:
        fit(monitor := FP8Monitor(2, layers_every_n_steps=2), batches(2), logger=logger)
    finally:
        logger.experiment.finish()
    _, config, history = wandb_records(tmp_path)
    assert history[-1]["throughput/tokens_per_s"] == 16 and history[-1]["fp8/min_snr_db"] > 15
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/fp8/layers_*.json")
    assert json.loads(table.read_text())["data"] == [list(row) for row in monitor.layers]
    assert "snr_by_layer" in json.dumps(config)
    assert not (tmp_path / "fp8_layers.png").exists()


def on_a_rank():
    rank = torch.distributed.get_rank()
    throughput.time = Clock
    data = [batch * (1 + 9 * rank) for batch in batches(3, rows=8 + 16 * rank)]
    module, monitor = Net(), FP8Monitor(1, layers_every_n_steps=3)
    options = {"devices": 2, "strategy": FP8FSDPStrategy(), "use_distributed_sampler": False}
    metrics = {
        key: float(value) for key, value in fit(monitor, data, module, **options).callback_metrics.items()
    }
    return metrics, monitor.layers, module.losses[-1], data[-1].abs().max().item()


def test_ranks_with_different_batches_report_the_same_totals():
    (metrics, layers, loss, _), (other_metrics, other_layers, other_loss, amax) = on_ranks(2, on_a_rank)
    assert metrics == other_metrics and layers == other_layers
    assert metrics["throughput/tokens_per_s"] == (8 + 24) / 0.5
    assert metrics["throughput/model_tflops"] == pytest.approx(32 * 6 * 32 * 48 / 1e12)
    assert metrics["health/loss"] == pytest.approx((loss + other_loss) / 2)
    assert layers[0][:3] == ("layers.0", "input", amax)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_statistics_do_not_depend_on_magnitude_or_pieces(size):
    recorder, values = cast_health.CastRecorder(), torch.randn(50, 32) * size
    for piece in values.split(3):
        recorder(Quantizer("a", "input", E4M3), piece, piece * 1.1)
    recorder(Quantizer("b", "input", E4M3), values * 0, values * 0)
    a, b = cast_health.summarize([recorder.sums()])
    assert a[2:] == pytest.approx((values.abs().max().item(), 0, 20), rel=1e-4, abs=0)
    assert b[2:] == (0, 0, cast_health.MAX_SNR_DB)


@pytest.mark.parametrize(
    ("batch", "tokens"),
    [
        ({"labels": torch.zeros(4), "input_ids": torch.ones(4, 9).long()}, 36),
        ({"input_ids": torch.ones(4, 4).long(), "attention_mask": torch.ones(4, 4).tril()}, 10),
        ((["a text"], torch.ones(4, 9, 32), torch.ones(4)), 36),
        ([torch.ones(4, 3, 8, 8), torch.ones(4)], 4),
        (SimpleNamespace(), 0),
    ],
)
def test_counting_tokens(batch, tokens):
    assert throughput.count_tokens(batch) == tokens


def test_the_flop_estimate_matches_a_count_of_the_matmuls():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    options = {"tie_word_embeddings": True, "attn_implementation": "eager"}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=200, num_hidden_layers=2, **sizes, **options))
    tokens = torch.randint(200, (3, 40))
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    counts = counter.get_flop_counts()["Global"]
    causal = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    assert throughput.FlopEstimate(model)(tokens) * tokens.numel() == pytest.approx(causal, rel=1e-3)


def test_bad_arguments_and_uncountable_batches():
    with pytest.raises(ValueError, match="every_n_steps"):
        FP8Monitor(every_n_steps=0)
    with pytest.warns(UserWarning, match="count_tokens"):
        fit(FP8Monitor(count_tokens=lambda _: 0), batches(1))
