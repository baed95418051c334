"""Lightning's own strategies on real ranks: ModelParallelStrategy in a Trainer and in Fabric, and DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric, strategies
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fp8lightning import FP8AdamW, FP8FabricPrecision, FP8Precision, leave_fp8
from tests.distributed.ranks import on_ranks
from tests.models import Task, error, loader, mlp, regression_batches, trainer

BATCHES = regression_batches(3)  # the same on all ranks, so one process is the reference


def shard(model, mesh):
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh["data_parallel"])
    return model


def split(model, mesh):
    return parallelize_module(
        model, mesh["tensor_parallel"], {"2": ColwiseParallel(), "4": RowwiseParallel()}
    )


def weights(model):
    return [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]


class Parallel(Task):
    def configure_model(self):
        self.parallelize(self.model, self.device_mesh)


def in_trainer(model, parallelize, sizes, epochs, load=None, save=None):
    task = Parallel(copy.deepcopy(model))
    task.parallelize = parallelize
    options = {"devices": 2, "max_epochs": epochs, "use_distributed_sampler": False}
    run = trainer(FP8Precision(), strategy=ModelParallelStrategy(*sizes), **options)
    run.fit(task, loader(BATCHES), ckpt_path=load)
    if save:
        run.save_checkpoint(save)
    return weights(task)


def in_fabric(model, parallelize, sizes, epochs, load=None, save=None):
    strategy = strategies.ModelParallelStrategy(parallelize, *sizes) if parallelize else "ddp"
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=[FP8FabricPrecision()])
    fabric.launch()
    model = fabric.setup(copy.deepcopy(model))
    optimizer = fabric.setup_optimizers(FP8AdamW(model.parameters(), lr=1e-2))
    state = {"model": model, "optimizer": optimizer}
    if load:
        fabric.load(load, state)
    for x, y in BATCHES * (epochs - bool(load)):
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    if save:
        fabric.save(save, state)
    return weights(model)


def check_on_two_ranks(folder):
    torch.manual_seed(0)
    model = mlp()
    alone = Task(copy.deepcopy(model))
    trainer(FP8Precision(), max_epochs=2).fit(alone, loader(BATCHES))
    for name, train, how in (("a", in_trainer, shard), ("b", in_fabric, shard), ("c", in_fabric, None)):
        unbroken = train(model, how, (2, 1), 2)
        assert error(unbroken, weights(alone)) < 1e-5, name
        train(model, how, (2, 1), 1, save=folder / name)
        dist.barrier()
        torch.testing.assert_close(train(model, how, (2, 1), 2, load=folder / name), unbroken, rtol=0, atol=0)

    for train in (in_trainer, in_fabric):
        for how in (split, lambda model, mesh: shard(split(model, mesh), mesh)):
            with pytest.raises(ValueError, match=r"tensor parallelism, which splits \S*\*.weight x2"):
                train(model, how, (1, 2), 1)


def test_data_parallel_trains_as_one_process_and_resumes_and_tensor_parallel_is_refused(tmp_path):
    on_ranks(2, check_on_two_ranks, tmp_path)

    leave_fp8(tmp_path / "a", tmp_path / "plain.ckpt")
    run = trainer(max_epochs=2)
    run.fit(Task(mlp()), loader(BATCHES), ckpt_path=tmp_path / "plain.ckpt")
    assert [state["step"] for state in run.optimizers[0].state.values()] == [6] * 8
