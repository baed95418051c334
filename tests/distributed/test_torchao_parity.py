"""The torchao back end's losses are those of a loop written by hand with torchao, DDP and FSDP2."""

from contextlib import nullcontext

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fp8lightning import FP8Precision
from tests.distributed.ranks import on_ranks
from tests.distributed.toys import STAGES, Llama, fit, loader, strategy_for, world

ACCUMULATE, STEPS = 2, 3


def by_hand(stage):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    module = Llama()
    model = convert_to_float8_training(
        module.model,
        config=Float8LinearConfig(emulate=True),
        module_filter_fn=lambda _, name: name != "lm_head",
    )
    if stage:
        mesh = init_device_mesh("cpu", (world(),))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=stage == 3)
    else:
        model = DistributedDataParallel(model)
    optimizer, losses = module.configure_optimizers(), []
    for index, batch in enumerate(loader(STEPS, ACCUMULATE), 1):
        last = index % ACCUMULATE == 0
        if stage:
            model.set_requires_gradient_sync(last or stage > 1)
            model.set_reshard_after_backward(last or stage == 3)
        with nullcontext() if stage or last else model.no_sync():
            loss = model(input_ids=batch, labels=batch).loss
            (loss / ACCUMULATE).backward()
        losses.append(loss.item())
        if last:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def compare_in_every_stage():
    wide = Llama()
    fit(wide, strategy_for(0), STEPS, ACCUMULATE)
    for stage in STAGES:
        model, plugin = Llama(), FP8Precision(backend="torchao", fp8_optimizer=False)
        fit(model, strategy_for(stage), STEPS, ACCUMULATE, plugins=[plugin])
        assert model.losses == by_hand(stage) != wide.losses, stage


def test_losses_are_equal_under_ddp_and_every_stage():
    on_ranks(2, compare_in_every_stage)
