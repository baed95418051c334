"""Data parallelism with nothing sharded."""

import inspect
from datetime import timedelta
from typing import Any, override

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from torch.nn.parallel import DistributedDataParallel

from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.gradients import Gradients
from fp8lightning.distributed.replicated_gradients import ReplicatedGradients
from fp8lightning.plugins.strategy import DEFAULT_TIMEOUT, FP8Strategy, StartMethod


class FP8DDPStrategy(FP8Strategy):
    """PyTorch's DDP, with a dtype of your choice for summing gradients and another for sending them.

    Args:
        accumulate_dtype: Holds the sum over micro-batches: float32, bfloat16 or float16.
        reduce_dtype: The communication dtype, once per optimizer step: the same three, or float8_e4m3fn.
        find_unused_parameters: Allow parameters that a backward pass does not reach. By default, only under
            manual optimization.
        timeout: How long a collective may wait.
        process_group_backend: By default NCCL on GPUs, and gloo on CPUs.
        start_method: How Lightning starts the ranks.
        accelerator: As in Lightning's strategies. The Trainer fills in this and the next four.
        parallel_devices: The devices of this node.
        cluster_environment: Where ranks and addresses come from.
        checkpoint_io: Writes and reads checkpoints that are one file. The default saves atomically.
        precision_plugin: Such as `FP8Precision`.
        **ddp_kwargs: Passed on to torch's `DistributedDataParallel`, such as `bucket_cap_mb`.
    """

    strategy_name = "fp8_ddp"

    def __init__(
        self,
        accumulate_dtype: torch.dtype | str = torch.float32,
        reduce_dtype: torch.dtype | str = torch.float32,
        *,
        find_unused_parameters: bool | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        process_group_backend: str | None = None,
        start_method: StartMethod = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        for option in ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period"):
            if ddp_kwargs.pop(option, None) is not None:
                raise ValueError(f"FP8DDPStrategy reduces gradients itself. Use reduce_dtype, not {option}.")
        # DDP is built late, and never on one device, where a misspelt option would pass unnoticed.
        if unknown := ddp_kwargs.keys() - inspect.signature(DistributedDataParallel).parameters.keys():
            raise TypeError(
                f"FP8DDPStrategy has no option {', '.join(sorted(unknown))}, nor has torch's "
                "DistributedDataParallel. See help(FP8DDPStrategy)."
            )
        super().__init__(
            accumulate_dtype,
            reduce_dtype,
            timeout=timeout,
            process_group_backend=process_group_backend,
            start_method=start_method,
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            **ddp_kwargs,
        )
        self.find_unused_parameters = find_unused_parameters

    @override
    def _place_model(self, restoring: bool) -> None:
        super()._place_model(restoring)
        if self.world_size > 1 and not self._fitting:
            _sync_module_states(self.module)  # DDP does it when fitting

    @override
    def _reduced_gradients(self, totals: Accumulator) -> Gradients:
        # Under manual optimization each backward pass usually reaches only one optimizer's parameters.
        manual, chosen = not self.module.automatic_optimization, self.find_unused_parameters
        self._ddp_kwargs["find_unused_parameters"] = manual if chosen is None else chosen
        self._ddp_kwargs["gradient_as_bucket_view"] = True
        if self._layer_sync:
            self._layer_sync.apply(self.module)
        self.configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        return ReplicatedGradients(self.model, totals, self.reduce_dtype)
