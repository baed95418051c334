"""Our own stacks, and the choice among all of them."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from bench import workloads
from bench.clock import Clock, Ticker
from bench.floor import time_floor
from bench.options import OPTIMIZERS, PEERS, sanity_problem
from bench.peers import make_optimizer, time_peer
from fp8lightning import FP8Precision
from fp8lightning.app.configs import compose
from fp8lightning.app.errors import require
from fp8lightning.app.job import train
from fp8lightning.app.run_folder import RunFolder


def measure(options: argparse.Namespace) -> dict[str, Any]:
    require(
        options.toy or torch.cuda.is_available(),
        "The benchmark needs a CUDA GPU. To try it without, add --toy.",
    )
    if options.stack == "launch":
        return _time_launch(options)
    stacks = {
        "fp8lightning": _time_train_py,
        "plugin": _time_plugin,
        "plugin-compiled": _time_plugin,
        "floor": time_floor,
    }
    stacks |= dict.fromkeys(PEERS, time_peer) | dict.fromkeys(OPTIMIZERS, _time_optimizer)
    clock = Clock(options)
    # Each returns how many classes its loss is over, if it has one.
    if classes := stacks[options.stack](options, clock):
        _require_sane(clock.loss, classes)
    return vars(options) | clock.results()


def _require_sane(loss: float, classes: int) -> None:
    problem = sanity_problem(loss, classes)
    require(not problem, str(problem))


def _time_train_py(options: argparse.Namespace, clock: Clock) -> int:
    """What a rank of train.py runs, with its data loader, offline W&B, monitor and progress bar."""
    train(compose(workloads.llama_overrides(options, clock.steps)), [Ticker(clock)])
    return options.vocab


def _time_launch(options: argparse.Namespace) -> dict[str, Any]:
    """The whole command for one step, tokenizing and exit included."""
    command = [sys.executable, "-m", "fp8lightning", *workloads.llama_overrides(options, 1)]
    started = time.perf_counter()
    status = subprocess.run(command).returncode
    seconds = time.perf_counter() - started
    require(not status, "train.py failed: see above.")
    folder = RunFolder(Path("run"))
    loss = folder.read(folder.summary_file)["train_loss"] or float("nan")
    _require_sane(loss, options.vocab)
    return vars(options) | {"launch_s": round(seconds, 1), "loss": round(loss, 4)}


class UsersModule(LightningModule):
    """Written with no thought of FP8."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        return self.model(**workloads.inputs(batch)).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **workloads.ADAMW)


def _time_plugin(options: argparse.Namespace, clock: Clock) -> int:
    workload = workloads.build(options, clock.steps, clock.device, torch.float32)
    for block in workloads.blocks(workload.model) if options.stack == "plugin-compiled" else ():
        block.compile()
    trainer = Trainer(
        plugins=[FP8Precision()],
        accelerator=clock.device.type,
        devices=1,
        max_steps=clock.steps,
        accumulate_grad_batches=options.accumulate,
        gradient_clip_val=1.0,
        callbacks=[Ticker(clock)],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(UsersModule(workload.model), workload.batches)
    return workload.classes


def _time_optimizer(options: argparse.Namespace, clock: Clock) -> None:
    """The step alone, over a model's bf16 weights. Its "tokens" are parameters."""
    parameters = list(workloads.build(options, 1, clock.device, torch.bfloat16).model.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = make_optimizer(OPTIMIZERS[options.stack], parameters)
    before = parameters[0][:64].detach().clone()
    clock.start()
    for _ in range(clock.steps):
        optimizer.step()
        clock.tick(sum(parameter.numel() for parameter in parameters), 0.0)
    moved = (parameters[0][:64] - before).abs().max()
    require(0 < moved < 1e-2, f"The optimizer moved a weight by {moved}, so the timing does not count.")
