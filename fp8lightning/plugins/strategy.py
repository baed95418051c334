"""What FP8DDPStrategy and FP8FSDPStrategy share, which is all that they do on one device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, override

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fp8lightning.distributed import checkpoint as checkpoints
from fp8lightning.distributed import states
from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.gradients import Gradients
from fp8lightning.distributed.materialize import materialize_unsharded
from fp8lightning.ops.dtypes import COMMUNICATION_DTYPES, HIGH_PRECISION_DTYPES, dtype_named
from fp8lightning.optim.adam import FP8Adam
from fp8lightning.optim.master import keep_fp32_copies
from fp8lightning.plugins.checkpoint_io import AtomicCheckpointIO, local_path
from fp8lightning.plugins.precision import FP8Precision

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]
DEFAULT_TIMEOUT = timedelta(minutes=30)  # Lightning's


class FP8Strategy(DDPStrategy):
    """Lightning's DDP strategy supplies the launchers and the cluster environments."""

    offload = False

    def __init__(
        self, accumulate_dtype: torch.dtype | str, reduce_dtype: torch.dtype | str, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.accumulate_dtype = dtype_named("accumulate_dtype", accumulate_dtype, HIGH_PRECISION_DTYPES)
        self.reduce_dtype = dtype_named("reduce_dtype", reduce_dtype, COMMUNICATION_DTYPES)
        self._gradients: Gradients | None = None
        self._model_is_ready = False
        self._sync = True

    @property
    def module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _fitting(self) -> bool:
        return self.module.trainer.state.fn == TrainerFn.FITTING

    def full_state_dict(self) -> dict[str, Any]:
        """Call it on all ranks. Rank 0 gets the module's full weights on its CPU, and the others `{}`."""
        return states.full_weights(self.module.state_dict(keep_vars=True), self.is_global_zero)

    def gradient_sums(self) -> list[Tensor]:
        """This rank's sums over the step's micro-batches so far, other than those that `.grad` holds."""
        return [] if self._gradients is None else self._gradients.sums()

    # Set-up

    @override
    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()

    @override
    def setup_distributed(self) -> None:
        if self.num_processes * self.num_nodes > 1:
            super().setup_distributed()

    @override
    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        self._model_is_ready = False

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if self.world_size == 1:  # keep the user's samplers, as on Lightning's own single device
            trainer._accelerator_connector.use_distributed_sampler = False
        self._prepare_model()
        if self._fitting:
            totals = Accumulator(self.accumulate_dtype, self.root_device, self.offload)
            if self.world_size == 1:
                self._gradients = Gradients(self.module.parameters(), totals)
                self._share_gradient_sums(self._gradients)
            else:
                self._refuse_sparse_gradients()
                self._gradients = self._reduced_gradients(totals)
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()  # it may turn Adam into FP8Adam, so it comes before what follows
        for optimizer in self.optimizers if self._fitting else ():
            keep_fp32_copies(optimizer)
            self._place_state(optimizer)

    def _prepare_model(self, restoring: bool = False) -> None:
        """Convert, then place: layers are chosen, and weights cast, while unsharded or on meta."""
        if self._model_is_ready:
            return
        self.precision_plugin.convert_module(self.module)
        self._place_model(restoring)
        self._model_is_ready = True

    def _place_model(self, restoring: bool) -> None:
        if any(isinstance(param, DTensor) for param in self.module.parameters()):
            raise ValueError(
                "This model is sharded, and runs only under FP8FSDPStrategy on the same devices. To use it "
                "elsewhere, load a checkpoint or `strategy.full_state_dict()` into a new model."
            )
        materialize_unsharded(self.module, self.root_device, restoring)
        self.model_to_device()

    def _reduced_gradients(self, totals: Accumulator) -> Gradients:
        raise NotImplementedError

    def _place_state(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, FP8Adam):  # it moves its own state
            optimizer.offload |= self.offload
        else:
            states.move_state(optimizer, "cpu" if self.offload else self.root_device)

    def _refuse_sparse_gradients(self) -> None:
        for name, module in self.module.named_modules():
            if (
                isinstance(module, nn.Embedding | nn.EmbeddingBag)
                and module.sparse
                and module.weight.requires_grad
            ):
                raise ValueError(
                    f"{type(self).__name__} reduces only dense gradients. Set sparse=False on {name}."
                )

    @override
    def teardown(self) -> None:
        self._close_gradients()
        module = self.lightning_module
        if module is None or not any(param.is_meta for param in module.parameters()):  # meta cannot move
            super().teardown()

    def _close_gradients(self) -> None:
        if self._gradients is not None:
            self._gradients.close()
            self._gradients = None
            self._share_gradient_sums(None)

    def _share_gradient_sums(self, gradients: Gradients | None) -> None:
        if isinstance(self.precision_plugin, FP8Precision):
            self.precision_plugin.gradient_sums = gradients

    # Training

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._sync = self._sync, False
        try:
            with super().block_backward_sync():
                yield
        finally:
            self._sync = before

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # The last step's gradients are about to be zeroed. Dropping them before forward saves memory, and
        # torch.compile cannot trace a weight whose gradient has another dtype.
        module = self.module
        if (
            self._gradients
            and module.automatic_optimization
            and not is_overridden("optimizer_zero_grad", module)
        ):
            self._gradients.discard()
        return super().training_step(*args, **kwargs)

    @override
    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._gradients is None:  # a backward pass outside `fit`
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        # As Lightning's, but `on_after_backward` must already see the reduced gradients.
        self.pre_backward(closure_loss)
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self.module)
        self._gradients.begin(self._sync)
        self.precision_plugin.backward(closure_loss, self.module, optimizer, *args, **kwargs)
        self.post_backward(closure_loss)
        self._gradients.end()
        if self._sync or not self.module.automatic_optimization:
            self._after_last_backward(optimizer)
        return self.precision_plugin.post_backward(closure_loss, self.module)

    def _after_last_backward(self, optimizer: Optimizer | None) -> None:
        assert self._gradients is not None
        self._gradients.publish()

    @override
    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: pl.LightningModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        def closure_with_reduced_gradients() -> Any:
            loss = closure()
            self._before_update(optimizer)
            return loss

        return Strategy.optimizer_step(self, optimizer, closure_with_reduced_gradients, model, **kwargs)

    def _before_update(self, optimizer: Optimizer) -> None:
        assert self._gradients is not None
        self._gradients.flush()
        self._after_last_backward(optimizer)  # the last micro-batch may have had no backward pass

    # Lightning's collectives. A run on one device stays out of any process group that an earlier run left.

    def _meets_others(self, group: Any = None) -> bool:
        if self.world_size > 1 and group in (None, torch.distributed.group.WORLD):
            self._settle()
        return self.world_size > 1

    def _settle(self) -> None:
        """Finish what other ranks may still need from this one."""

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._meets_others():
            super().barrier(*args, **kwargs)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return super().broadcast(obj, src) if self._meets_others() else obj

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().reduce(tensor, group, reduce_op) if self._meets_others(group) else tensor

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(tensor, group, sync_grads) if self._meets_others(group) else tensor

    # Checkpoints

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = AtomicCheckpointIO()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def load_checkpoint(
        self, checkpoint_path: checkpoints.PathLike, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = local_path(checkpoint_path)
        if path and (isinstance(self.checkpoint_io, AtomicCheckpointIO) or path.is_dir()):
            return self._read_checkpoint(path, weights_only)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def _read_checkpoint(self, path: checkpoints.PathLike, weights_only: bool | None) -> dict[str, Any]:
        return checkpoints.load_whole(path, weights_only, model_only=not self._fitting)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._prepare_model(restoring=strict is not False)  # Lightning loads before `setup`
        self.module.load_state_dict(
            states.split_weights(self.module, checkpoint["state_dict"]), strict=strict
        )

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            states.load_optimizer(optimizer, saved)
            self._place_state(optimizer)
