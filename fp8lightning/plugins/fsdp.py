"""ZeRO stages 1, 2 and 3 on FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, override

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from fp8lightning.backends.blocks import BlockNames
from fp8lightning.distributed import checkpoint as checkpoints
from fp8lightning.distributed import states
from fp8lightning.distributed.accumulate import Accumulator
from fp8lightning.distributed.gradients import Gradients
from fp8lightning.distributed.sharded_gradients import ShardedGradients
from fp8lightning.distributed.sharding import Sharding, shard_mesh, sharding_of
from fp8lightning.optim.adam import FP8Adam
from fp8lightning.plugins.checkpoint_io import local_path
from fp8lightning.plugins.precision import FP8Precision
from fp8lightning.plugins.strategy import DEFAULT_TIMEOUT, FP8Strategy, StartMethod


class FP8FSDPStrategy(FP8Strategy):
    """Shards an unchanged LightningModule. On one device it wraps nothing.

    Args:
        accumulate_dtype: Holds the sum over micro-batches: float32, bfloat16 or float16.
        reduce_dtype: The communication dtype of gradients: the same three, or float8_e4m3fn.
        stage: 1 shards the optimizer's state, 2 also the gradients, 3 also the weights.
        replicas: Shard over `world_size / replicas` neighbouring ranks, and replicate across those groups.
        offload: Keep gradients and optimizer state on the host.
        blocks: The modules to all-gather one at a time: classes, class names or globs over module names.
            By default, the members of the model's outermost lists.
        fp8_gather: All-gather FP8 layers' weights as FP8. Your own code must not read them in a step.
        static_graph: A promise that all ranks use the same parameters in every step, so they need not check.
        find_unused_parameters: Accepted as in DDP, and without effect: unused parameters always work.
        timeout: How long a collective may wait.
        process_group_backend: By default NCCL on GPUs, and gloo on CPUs.
        start_method: How Lightning starts the ranks. On several devices, only "popen" works.
        accelerator: As in Lightning's strategies. The Trainer fills in this and the next four.
        parallel_devices: The devices of this node.
        cluster_environment: Where ranks and addresses come from.
        checkpoint_io: Writes and reads checkpoints that are one file. The default saves atomically.
        precision_plugin: Such as `FP8Precision`.
    """

    strategy_name = "fp8_fsdp"

    def __init__(
        self,
        accumulate_dtype: torch.dtype | str = torch.float32,
        reduce_dtype: torch.dtype | str = torch.float32,
        *,
        stage: int = 3,
        replicas: int = 1,
        offload: bool = False,
        blocks: BlockNames | str | type[nn.Module] | None = None,
        fp8_gather: bool = False,
        static_graph: bool = False,
        find_unused_parameters: bool | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        process_group_backend: str | None = None,
        start_method: StartMethod = "popen",
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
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
        )
        if stage not in (1, 2, 3):
            raise ValueError(
                f"stage={stage!r} is not a ZeRO stage. Choose 1, 2 or 3, or FP8DDPStrategy for none."
            )
        if not isinstance(replicas, int) or replicas < 1:
            raise ValueError(f"replicas={replicas!r} must be a whole number, 1 or more.")
        self.stage, self.replicas, self.offload = stage, replicas, offload
        self.blocks = [blocks] if isinstance(blocks, str | type) else blocks
        self.fp8_gather, self.static_graph = fp8_gather, static_graph
        self._sharding: Sharding | None = None
        self._report: object = None

    @property
    def mesh(self) -> DeviceMesh:
        sharding = sharding_of(self.module)
        return sharding.mesh if sharding else shard_mesh(self.root_device, self.replicas)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """On all ranks, outside the step methods: lets you call the model's parts, as `generate` does."""
        if self._sharding is None:
            yield
            return
        with self._sharding.gathered():
            yield

    # Set-up

    @override
    def setup_environment(self) -> None:
        ranks = self.num_processes * self.num_nodes
        if ranks % self.replicas:
            raise ValueError(
                f"replicas={self.replicas} does not divide the {ranks} device(s) of this run. "
                "Choose a divisor, or more devices."
            )
        if (sharding := sharding_of(self.module)) and sharding.replicas != self.replicas:
            raise ValueError(
                f"This model is already sharded with replicas={sharding.replicas}. Build it anew."
            )
        if ranks > 1 and self._start_method != "popen":
            raise ValueError(
                "A sharded model cannot return to the process that spawned it. Leave start_method out."
            )
        for callback in self.module.trainer.callbacks if ranks > 1 else ():  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise ValueError(
                    f"{type(callback).__name__} needs unsharded weights. Use FP8DDPStrategy with it."
                )
        super().setup_environment()

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """`trainer.init_module(empty_init=True)` builds on the meta device."""
        with (
            torch.device("meta") if empty_init else self.root_device,
            self.precision_plugin.tensor_init_context(),
        ):
            yield

    @override
    def _place_model(self, restoring: bool) -> None:
        if self.world_size == 1:
            super()._place_model(restoring)
            return
        self._sharding = sharding_of(self.module)
        if self._sharding is None:
            if self._layer_sync:  # for good: it replaces modules, which sharding does not survive
                self._layer_sync.apply(self.module)
            self._sharding = Sharding(
                self.module,
                self.root_device,
                self.mesh,
                blocks=self.blocks,
                static_graph=self.static_graph,
                timeout=self._timeout,
                restoring=restoring,
            )
            for toggle in ("toggle_optimizer", "untoggle_optimizer"):
                self._sharding.sync_trainable_after(toggle)
        self._sharding.configure(self.stage, self.fp8_gather)
        # FSDP2 reuses the tensors of its first all-gather. Made in inference mode, they cannot train.
        trainer = self.module.trainer
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False

    @override
    def _reduced_gradients(self, totals: Accumulator) -> Gradients:
        assert self._sharding is not None
        return ShardedGradients(
            self._sharding, totals, self.reduce_dtype, not self.module.automatic_optimization
        )

    @override
    def teardown(self) -> None:
        if self.world_size == 1:
            super().teardown()
            return
        # The shards stay on their devices, for the next call.
        self._close_gradients()
        self._reshard()
        assert self.cluster_environment is not None and self.accelerator is not None
        for plugin in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            plugin.teardown()

    @override
    def on_exception(self, exception: BaseException) -> None:
        if "DTensor" in str(exception):
            exception.add_note(
                "FP8FSDPStrategy: a block's weights are unsharded only inside that block's forward, and "
                "the others only inside the step methods. Name modules whose own forward is called with "
                "blocks=[...], or wrap the code in `with trainer.strategy.gathered():`."
            )

    # Training

    def _run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = partial(step, *args, **kwargs)
        return call() if self._sharding is None else self._sharding.run(call)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # The plugin makes a new report whenever it moves a layer into or out of FP8.
        report = getattr(self.precision_plugin, "report", None)
        if self._sharding is not None and report is not self._report:
            self._report = report
            self._sharding.configure(self.stage, self.fp8_gather)
        return self._run(super().training_step, *args, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().validation_step, *args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().test_step, *args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().predict_step, *args, **kwargs)

    @override
    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        super().pre_backward(closure_loss)
        if self._sharding is not None:
            self._sharding.watch(closure_loss)

    def _reshard(self) -> None:
        if self._sharding is not None:
            self._sharding.reshard()

    @override
    def _after_last_backward(self, optimizer: Optimizer | None) -> None:
        assert self._gradients is not None
        if self.module.automatic_optimization:
            self._reshard()  # hooks find the gradients on `module.parameters()`
            optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
            if self.offload and isinstance(optimizer, FP8Adam) and self._clips_on_host():
                params = [param for group in optimizer.param_groups for param in group["params"]]
                optimizer.gradients = {**(optimizer.gradients or {}), **self._gradients.hand_over(params)}
        super()._after_last_backward(optimizer)

    def _clips_on_host(self) -> bool:
        """Lightning's own precisions look for gradients only in `.grad`, which must be on the device."""
        return isinstance(self.precision_plugin, FP8Precision)

    @override
    def _before_update(self, optimizer: Optimizer) -> None:
        super()._before_update(optimizer)
        self._reshard()
        if self.offload and not isinstance(optimizer, FP8Adam):
            states.move_state(optimizer, self.root_device)

    @override
    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: pl.LightningModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        with states.MaskedAssignment() if isinstance(optimizer, torch.optim.Rprop) else nullcontext():
            result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self.offload:
            self._place_state(optimizer)
            if isinstance(optimizer, FP8Adam):
                optimizer.gradients = None
        self._reshard()
        if self._sharding is not None and not self.module.automatic_optimization:
            self._sharding.unshard_root()  # `training_step` goes on
        return result

    @override
    def _settle(self) -> None:
        if self._sharding is not None:
            self._sharding.order.settle()

    def _start_loop(self) -> None:
        if self._sharding is not None:
            self._settle()
            self._sharding.reshard()  # a callback may have changed the weights
            self._sharding.evaluating = True
            self._sharding.refresh()  # now, as a rank may have no batch

    def _end_loop(self) -> None:
        self._settle()
        self._reshard()

    def _end_evaluation(self) -> None:
        self._end_loop()
        if self._sharding is not None:
            self._sharding.evaluating = False

    on_validation_start = on_test_start = on_predict_start = _start_loop
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    # Checkpoints

    @override
    def full_state_dict(self) -> dict[str, Any]:
        self._end_loop()
        return super().full_state_dict()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._end_loop()
        return super().lightning_module_state_dict()

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: checkpoints.PathLike, storage_options: Any = None
    ) -> None:
        if self._sharding is None:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif (path := local_path(filepath)) is None or storage_options is not None:
            raise ValueError(
                f"Cannot save shards to {filepath}. Give a plain path on a file system that all ranks share."
            )
        else:
            checkpoints.save_sharded(checkpoint, path)

    @override
    def _read_checkpoint(self, path: checkpoints.PathLike, weights_only: bool | None) -> dict[str, Any]:
        if self.world_size == 1:
            return super()._read_checkpoint(path, weights_only)
        return checkpoints.load(
            path, partial(states.empty_on_host, self.mesh), weights_only, not self._fitting
        )
