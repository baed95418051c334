"""LightningCLI builds each public class from YAML, and from the YAML that it saves."""

import sys
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

import fp8lightning
from tests.models import loader, mlp, regression_batches

CONFIG = """
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 1
  logger: false
  enable_progress_bar: false
  plugins:
    - class_path: fp8lightning.FP8Precision
      init_args: {{{precision}}}
  strategy:
    class_path: fp8lightning.{strategy}
    init_args: {{accumulate_dtype: bf16, reduce_dtype: fp8, timeout: "0:10:00", {options}}}
    dict_kwargs: {{{ddp_options}}}
  callbacks:
    - class_path: fp8lightning.FP8Monitor
      init_args: {{every_n_steps: 2, {monitor}}}
optimizer:
  class_path: fp8lightning.{optimizer}
  init_args: {{lr: 0.01, betas: [0.9, 0.95], weight_decay: 0.1, offload: true}}
"""


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = mlp()

    def training_step(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()

    def train_dataloader(self):
        return loader(regression_batches(2))


@pytest.mark.parametrize(
    ("strategy", "options", "optimizer", "precision"),
    [
        (
            "FP8DDPStrategy",
            "find_unused_parameters: true",
            "FP8Adam",
            "exclude: [model.2], scaling: tensorwise",
        ),
        (
            "FP8FSDPStrategy",
            "stage: 2, blocks: [Linear]",
            "FP8AdamW",
            "exclude: model.2, weight_dtype: bf16, fast_accum: none, grad_format: e4m3",
        ),
    ],
)
def test_each_class_is_built_trains_and_is_saved(
    strategy, options, optimizer, precision, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    fields = {"strategy": strategy, "options": options, "optimizer": optimizer, "precision": precision}
    is_ddp = strategy == "FP8DDPStrategy"
    fields["ddp_options"] = "bucket_cap_mb: 50" if is_ddp else ""
    fields["monitor"] = "flops_per_token: 1.0e+6" if is_ddp else "count_tokens: builtins.len"
    (tmp_path / "mine.yaml").write_text(CONFIG.format(**fields))
    for config in ("mine.yaml", "config.yaml"):
        cli = LightningCLI(Regression, args=["fit", "-c", config], save_config_kwargs={"overwrite": True})
        run = cli.trainer
        assert run.global_step == 2 and run.precision_plugin.report.fp8_layers == ["model.4"]
        assert type(run.strategy) is getattr(fp8lightning, strategy)
        assert (run.strategy.reduce_dtype, run.strategy._timeout) == (
            torch.float8_e4m3fn,
            timedelta(minutes=10),
        )
        assert type(run.optimizers[0]) is getattr(fp8lightning, optimizer) and run.optimizers[0].offload
        assert tuple(run.optimizers[0].defaults["betas"]) == (0.9, 0.95)
        assert [c.every_n_steps for c in run.callbacks if isinstance(c, fp8lightning.FP8Monitor)] == [2]
