"""Data parallelism with nothing sharded."""

from typing import Any

import torch
from lightning.pytorch.overrides.distributed import _sync_module_states
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.gradients import Gradients
from fp8lightning.distributed.replicated import ReplicatedGradients
from fp8lightning.plugins.strategy import FP8Strategy


class FP8DDPStrategy(FP8Strategy):
    """PyTorch's DDP, with a dtype of your choice for summing gradients and another for sending them.

    Args:
        accumulate_dtype: Holds the sum over micro-batches: float32, bfloat16 or float16.
        reduce_dtype: Goes on the wire, once per optimizer step: the same three, or float8_e4m3fn.
        **kwargs: Those of Lightning's `DDPStrategy`, such as `find_unused_parameters`.
    """

    strategy_name = "fp8_ddp"

    def __init__(
        self,
        accumulate_dtype: torch.dtype | str = torch.float32,
        reduce_dtype: torch.dtype | str = torch.float32,
        **kwargs: Any,
    ) -> None:
        super().__init__(accumulate_dtype, reduce_dtype, **kwargs)

    @override
    def _place_model(self, restoring: bool) -> None:
        super()._place_model(restoring)
        if self.world_size > 1 and not self._fitting:
            _sync_module_states(self.module)  # DDP does it when fitting

    @override
    def _reduced_gradients(self, totals: Accumulator) -> Gradients:
        # Under manual optimization each backward pass usually reaches only one optimizer's parameters.
        self._ddp_kwargs.setdefault("find_unused_parameters", not self.module.automatic_optimization)
        self._ddp_kwargs["gradient_as_bucket_view"] = True
        if self._layer_sync:
            self._layer_sync.apply(self.module)
        self.configure_ddp()
        assert isinstance(self.model, DistributedDataParallel)
        return ReplicatedGradients(self.model, totals, self.reduce_dtype)
