"""Running train.py's own training step under the counter."""

import gc
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from typing import Any, override

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.optim import Optimizer
from transformers import PretrainedConfig

from fp8lightning.app.data.batches import Batch, Batches
from fp8lightning.app.data.mixture import Mixture
from fp8lightning.app.data.prepare import Data
from fp8lightning.app.errors import UserError, as_user_error, require
from fp8lightning.app.model import load_config
from fp8lightning.app.module import LanguageModel, build_optimizer
from fp8lightning.app.planning.counter import OperatorCounter, counting
from fp8lightning.app.planning.ranks import FirstRank, fake_ranks
from fp8lightning.app.planning.work import Work
from fp8lightning.app.settings import Settings
from fp8lightning.app.tokenizer import byte_tokenizer, load_tokenizer
from fp8lightning.app.trainer import build_trainer, weight_dtype
from fp8lightning.optim.adam import FP8Adam
from fp8lightning.optim.shards import local
from fp8lightning.plugins.precision import FP8Precision
from fp8lightning.plugins.strategy import FP8Strategy


@dataclass(frozen=True)
class Step:
    """One optimizer step of rank 0, which has the largest shards and micro-batches."""

    parameters: int
    ranks: int
    micro_batches: int
    tokens: int  # of all ranks
    work: Work
    peak_bytes: int
    kept_bytes: int  # between micro-batches
    start_bytes: int  # the peak before, while the model is built and the first steps run
    host_bytes: int


def count_step(settings: Settings) -> Step:
    """What a step with these settings asks of each GPU, if every sequence is `data.seq_len` long."""
    _refuse_uncountable(settings)
    gc.collect()  # until it is collected, an earlier model updates its scale guesses at each optimizer step
    config = _model_config(settings)
    is_pretrained, ranks = bool(settings.model.name), _rank_count(settings)
    settings = _on_this_cpu(settings, ranks)
    with as_user_error("optimizer"):
        build_optimizer(settings, [torch.nn.Parameter(torch.zeros(1, 1))])
    trainer = build_trainer(settings)
    require(
        isinstance(trainer.strategy, FP8Strategy),
        f"Cannot plan {type(trainer.strategy).__name__}. Choose a strategy from train.py --help.",
    )
    if isinstance(trainer.precision_plugin, FP8Precision):
        trainer.precision_plugin.layer_choice.keep_first_guess()  # there are no values to watch
    micro_batches, data = trainer.accumulate_grad_batches, settings.data
    sequences = _FullSequences(data.batch_size, data.seq_len)
    batches, repeats = _distinct(
        list(Batches(sequences, range(1), data.batch_size, data.seq_len, 0, ranks, micro_batches))
    )
    # The first step makes the optimizer's state. In the second, DDP rebuilds its buckets.
    steps = 2 if ranks == 1 else 3
    trainer.accumulate_grad_batches, trainer.fit_loop.epoch_loop.max_steps = len(batches), steps
    trainer.limit_val_batches = 0

    module = _PlannedModel(settings, config, Data(Mixture([sequences])), batches * steps)
    with fake_ranks(ranks), counting() as counter:
        recorder = _Recorder(counter)
        trainer.callbacks[:] = [recorder]  # type: ignore[attr-defined]
        try:
            trainer.fit(module)
        except (ValueError, MisconfigurationException) as error:
            if recorder.starts:
                raise
            raise UserError(str(error)) from error  # the plugins refuse the settings

    work, last = Work(), -len(batches)
    for part, times in zip(recorder.parts[last:], repeats, strict=True):
        work.add(part, times)
    usage, start = counter.memory.usage(), recorder.starts[last]
    # Pretrained weights wait on the host, and move to the device a block at a time.
    built = recorder.starts[0] if is_pretrained else 0
    # An offloaded sum visits the device to be added to. On a CPU that makes no copy.
    visitor = counter.memory.largest_on_host
    return Step(
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        ranks=ranks,
        micro_batches=micro_batches,
        tokens=data.batch_size * data.seq_len,
        work=work,
        peak_bytes=max(usage[start : recorder.ends[-1] + 1]) + visitor,
        kept_bytes=usage[recorder.ends[last]],
        start_bytes=max(usage[built : start + 1]),
        host_bytes=max(counter.memory.usage(on_host=True)),
    )


def _refuse_uncountable(settings: Settings) -> None:
    backend = settings.precision.get("backend", "native")
    require(
        backend == "native",
        f"Cannot plan precision.backend={backend}: only the native back end's kernels can be counted without "
        "a GPU. Plan precision=fp8, or measure a few steps on a GPU.",
    )
    require(find_spec("triton"), "Planning loads the GPU kernels, which need Triton: pip install triton")


def _model_config(settings: Settings) -> PretrainedConfig:
    """A tokenizer is loaded only if it decides the size of the vocabulary."""
    is_decided = settings.model.name or settings.model.config.get("vocab_size")
    return load_config(settings, byte_tokenizer() if is_decided else load_tokenizer(settings))


def _rank_count(settings: Settings) -> int:
    devices = settings.trainer["devices"]
    count = len(devices) if isinstance(devices, list) else devices
    require(
        isinstance(count, int) and count > 0,
        f"Cannot plan trainer.devices={devices}. Give a node's number of GPUs, such as trainer.devices=8.",
    )
    return int(count * settings.trainer["num_nodes"])


def _on_this_cpu(settings: Settings, ranks: int) -> Settings:
    """The same run as one process with untrained weights, in the dtypes that a GPU would choose."""
    settings = deepcopy(settings)
    settings.model.name = None
    settings.trainer |= {"accelerator": "cpu", "devices": 1, "num_nodes": ranks, "val_check_interval": None}
    settings.strategy["cluster_environment"] = FirstRank()
    for key in ("weight_dtype", "compute_dtype"):
        if settings.precision.get(key) == "auto":
            settings.precision[key] = "bf16"
    return settings


@dataclass
class _FullSequences:
    count: int
    length: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.ones(self.length, np.int64)
        return tokens, tokens

    def count_tokens(self, index: int) -> int:
        return self.length

    def count_targets(self, index: int) -> int:
        return self.length - 1


def _distinct(batches: list[Batch]) -> tuple[list[Batch], list[int]]:
    """The micro-batches to run, and how many of the step's each stands for.

    The first casts the weights and the last steps the optimizer. Those between differ only by their shapes.
    """
    runs = [batches[:1], *(list(run) for _, run in groupby(batches[1:-1], lambda b: b["input_ids"].shape))]
    runs += [batches[-1:]] if len(batches) > 1 else []
    return [run[0] for run in runs], [len(run) for run in runs]


class _PlannedModel(LanguageModel):
    def __init__(
        self, settings: Settings, config: PretrainedConfig, data: Data, batches: list[Batch]
    ) -> None:
        super().__init__(settings, config, data, weight_dtype(settings))
        self.batches = batches

    @override
    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(self.batches, batch_size=None)  # type: ignore[arg-type]

    @override
    def configure_optimizers(self) -> Optimizer:
        optimizer = super().configure_optimizers()
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # torch's default on a GPU
        return optimizer


class _Recorder(Callback):
    """Notes each micro-batch's work, the moments at which it starts and ends, and what is offloaded."""

    def __init__(self, counter: OperatorCounter) -> None:
        self.counter = counter
        self.parts: list[Work] = []
        self.starts: list[int] = []
        self.ends: list[int] = []

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        streams = isinstance(trainer.optimizers[0], FP8Adam) and isinstance(
            trainer.precision_plugin, FP8Precision
        )
        require(
            streams or not _strategy(trainer).offload,
            "Cannot plan strategy.offload=true without FP8 Adam state: any other optimizer returns to the "
            "GPU for its step. Plan strategy.offload=false, which bounds its memory.",
        )

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self.counter.take_work()
        self.starts.append(self.counter.memory.now)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self.counter.memory.place_on_host(_offloaded(trainer))

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self.parts.append(self.counter.take_work())
        self.ends.append(self.counter.memory.now)
        self.counter.memory.place_on_host(_offloaded(trainer))


def _strategy(trainer: Trainer) -> FP8Strategy:
    assert isinstance(trainer.strategy, FP8Strategy)
    return trainer.strategy


def _offloaded(trainer: Trainer) -> Iterator[Tensor]:
    if _strategy(trainer).offload:
        optimizer = trainer.optimizers[0]
        assert isinstance(optimizer, FP8Adam)
        yield from _strategy(trainer).gradient_sums()
        yield from map(local, (optimizer.gradients or {}).values())
        for state in optimizer.state.values():
            yield from (local(value) for key, value in state.items() if key != "step")
