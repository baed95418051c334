"""An unchanged LightningModule keeps all of Lightning's ways under the strategies."""

import os
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loops import utilities as loop_utilities
from torch import nn
from torch.utils.data import DataLoader

from fp8lightning import FP8DDPStrategy, FP8FSDPStrategy
from tests.distributed.ranks import on_ranks, server
from tests.distributed.toys import (
    STAGES,
    Block,
    Llama,
    Steps,
    Toy,
    assert_same,
    fit,
    loader,
    rank,
    strategy_for,
    tokens,
    trained,
    trainer_for,
    update_error,
    weights,
)


class Inspects(Toy):
    def on_train_batch_end(self, *args):
        assert self.trainer.model is self and not dist.is_initialized()
        assert self.trainer.strategy.launcher is None
        assert all(type(p) is nn.Parameter and not p._post_accumulate_grad_hooks for p in self.parameters())
        assert type(self.blocks[0]) is Block and not self.blocks[0]._forward_pre_hooks


@pytest.mark.parametrize(("name", "kind"), [("fp8_ddp", FP8DDPStrategy), ("fp8_fsdp", FP8FSDPStrategy)])
def test_one_device_wraps_nothing_and_matches_lightning_exactly(name, kind):
    def run(model, strategy):
        trainer = trainer_for(strategy, use_distributed_sampler=True, accumulate_grad_batches=2, max_epochs=2)
        trainer.fit(model, DataLoader(tokens(1)[0], batch_size=3, shuffle=True))
        return trainer

    model, plain = Inspects(), Toy()
    torch.manual_seed(1)
    assert type(run(model, name).strategy) is kind
    torch.manual_seed(1)
    run(plain, "auto")
    assert_same(weights(model), weights(plain))


def test_bf16_weights_are_left_as_they_were_found():
    model = Toy().bfloat16()
    fit(model, strategy_for(3), accumulate=2)
    model.loss(tokens(1)[0]).backward()
    assert model.embed.weight.grad.dtype == torch.bfloat16


def test_compiled_modules_see_no_gradient_of_another_dtype():
    model = Toy().bfloat16()
    model.blocks[0].compile(backend="aot_eager", fullgraph=True, dynamic=False)
    # Each new length compiles again: in the middle of a window, and straight after a step.
    batches = [tokens(1)[0][:, :length] for length in (3, 4, 5)]
    trainer = trainer_for(strategy_for(3), accumulate_grad_batches=2)
    trainer.fit(model, iter(batches))
    assert trainer.global_step == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FP8FSDPStrategy(stage=0), "Choose 1, 2 or 3"),
        (lambda: FP8FSDPStrategy(replicas=0), "1 or more"),
        (lambda: FP8FSDPStrategy(cpu_offload=True), "unexpected keyword argument 'cpu_offload'"),
        (lambda: FP8DDPStrategy(bucket_mb=5), "no option bucket_mb"),
        (lambda: FP8FSDPStrategy(accumulate_dtype=torch.float8_e4m3fn), "'fp32', 'bf16', 'fp16'\\."),
        (lambda: FP8DDPStrategy(reduce_dtype="fp4"), "'fp16', 'fp8'"),
        (lambda: FP8DDPStrategy(ddp_comm_hook=print), "Use reduce_dtype"),
        (lambda: fit(Toy(), FP8FSDPStrategy(replicas=2)), "does not divide"),
    ],
)
def test_a_bad_option_names_the_fix(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def in_any_order(stage, precision):
    model, results = Toy(seed=rank()), []
    for calls in (("validate", "fit", "predict"), ("test", "fit", "validate")):  # two Trainers, one model
        trainer = trainer_for(strategy_for(stage), precision=precision, limit_val_batches=1)
        for call in calls:
            if call == "fit":
                trainer.fit(model, loader(2), loader(1))
            elif call == "predict":
                results.append(trainer.strategy.reduce(trainer.predict(model, loader(1))[0].float()).item())
            else:
                results.append(getattr(trainer, call)(model, loader(1), verbose=False)[0]["loss"])
    with torch.no_grad():
        return [*results, model.loss(tokens(1)[0]).item()]


def orders_in_each_stage(precision):
    return [in_any_order(stage, precision) for stage in STAGES]


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-true", 2e-2)])
def test_fit_validate_test_and_predict_run_in_any_order(precision, tolerance):
    wanted = in_any_order(0, precision)
    assert wanted[0] != wanted[1] != wanted[3]
    for got in on_ranks(2, orders_in_each_stage, precision)[0]:
        assert got == pytest.approx(wanted, rel=tolerance)


def validate_in_inference_mode_then_fit():
    # Lightning uses inference mode on NCCL, but not once it sees gloo.
    loop_utilities._distributed_is_initialized = lambda: False
    model = Toy()
    trainer = trainer_for(strategy_for(3))
    trainer.validate(model, loader(1), verbose=False)
    trainer.fit(model, loader(3))
    return weights(model)


def test_validating_first_does_not_leave_inference_tensors_behind():
    got = on_ranks(2, validate_in_inference_mode_then_fit)[0]
    assert update_error(got, trained(Toy()), weights(Toy())) < 1e-4


class Adversaries(Steps):
    """Two optimizers, both with weights outside any block, toggled and clipped by hand."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker = nn.ModuleDict({"embed": nn.Embedding(17, 10), "block": Block(10, 7)})
        self.judge, self.verdict = nn.Sequential(Block(10, 7), Block(10, 5)), nn.Linear(10, 1)
        self.noise = nn.Parameter(torch.ones(10))

    def score(self, batch):
        return self.verdict(self.judge(self.maker.block(self.maker.embed(batch) * self.noise))).tanh().mean()

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            for index, half in enumerate(batch.chunk(2)):
                with optimizer.toggle_model(sync_grad=index == 1):
                    self.manual_backward(sign * self.score(half))
            if sign == 1:
                self.clip_gradients(optimizer, gradient_clip_val=0.1)
            else:
                nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad() if sign == 1 else self.zero_grad()

    def configure_optimizers(self):
        makers = [*self.maker.parameters(), self.noise]
        return self.optimizer(makers), self.optimizer([*self.judge.parameters(), *self.verdict.parameters()])


class Discards(Toy):
    """Throws one backward pass away, and steps on one that it never asked to have reduced."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(100 * self.loss(batch))
        optimizer.zero_grad()
        with optimizer.toggle_model(sync_grad=not isinstance(self.trainer.strategy, FP8FSDPStrategy)):
            self.manual_backward(self.loss(batch))
        optimizer.step()


def optimize_manually(kind):
    cases = [(stage, {}) for stage in STAGES] + [(0, {"accumulate_dtype": "float16"}), (1, {"offload": True})]
    return [trained(kind(), strategy_for(stage, **options)) for stage, options in cases]


@pytest.mark.parametrize("kind", [Adversaries, Discards])
@pytest.mark.parametrize("ranks", [1, 2])
def test_manual_optimization_gives_lightnings_update(kind, ranks):
    wanted = trained(kind())
    errors = [
        update_error(got, wanted, weights(kind())) for got in on_ranks(ranks, optimize_manually, kind)[0]
    ]
    assert errors.pop(4) < 2e-3 and max(errors) < 1e-4, errors


class Unfreezes(Toy):
    def on_train_batch_start(self, batch, batch_idx):
        for module in (self.blocks[0], self.embed):
            module.requires_grad_(batch_idx >= 3)


def unfreeze_midway():
    return [trained(Unfreezes(), strategy_for(stage), accumulate=2) for stage in STAGES[1:]]


def test_weights_may_be_unfrozen_in_the_middle_of_a_window():
    model = Unfreezes()
    halves = [step.view(2, 2, 3, -1)[:, half].flatten(0, 1) for step in tokens(3) for half in (0, 1)]
    trainer_for(accumulate_grad_batches=2).fit(model, iter(halves))
    for got in on_ranks(2, unfreeze_midway)[0]:
        assert update_error(got, weights(model), weights(Toy())) < 1e-4


def generate_after_fit():
    model = Llama()
    trainer = fit(model, strategy_for(3))
    prompt, length = tokens(1)[0][:1], 2 + 3 * rank()  # ranks stop at different times
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False, "synced_gpus": False}
    with trainer.strategy.gathered():
        got = model.model.generate(prompt, **options)
    plain = Llama()
    plain.load_state_dict(weights(model))
    assert_same(got, plain.model.generate(prompt, **options))


def test_a_sharded_model_generates():
    on_ranks(2, generate_after_fit)


class ReachesIntoBlocks(Toy):
    def loss(self, batch):
        return self.blocks[0].up(self.embed(batch)).mean()


def misuse_shards():
    with pytest.raises(ValueError, match="needs unsharded weights"):
        fit(Toy(), strategy_for(3), callbacks=[WeightAveraging()])
    with pytest.raises(ValueError, match=r"matches no module.*Block"):
        fit(Toy(), strategy_for(3, blocks="Blok"))
    sparse = Toy()
    sparse.embed.sparse = True
    with pytest.raises(ValueError, match="sparse=False on embed"):
        fit(sparse, strategy_for(0))
    model = ReachesIntoBlocks()
    with pytest.raises(RuntimeError, match=r"blocks=\["):
        fit(model, strategy_for(3))
    with pytest.raises(ValueError, match="This model is sharded"):
        fit(model, strategy_for(0))
    if rank() == 0:  # one device, beside a process group that it must not use
        trainer_for(strategy_for(3), devices=1).test(Toy(), loader(1), verbose=False)


def test_what_sharding_cannot_do_is_explained():
    on_ranks(2, misuse_shards)


SCRIPT = """
import sys, torch
from tests.distributed.toys import *

model = Toy()
class Batches(pl.LightningDataModule):
    def train_dataloader(self):  # once the ranks exist
        return loader(3)
trainer = trainer_for("fp8_fsdp", devices=int(sys.argv[2]), num_nodes=int(sys.argv[3]))
trainer.fit(model, Batches())
whole = trainer.strategy.full_state_dict()
if trainer.is_global_zero:
    torch.save((type(trainer.strategy.cluster_environment).__name__, trainer.world_size, whole), sys.argv[1])
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def slurm_node(index):
    numbers = {"SLURM_NODEID": index, "SLURM_PROCID": index, "SLURM_LOCALID": 0, "SLURM_NTASKS": 2}
    job = {"SLURM_JOB_ID": 1, "SLURM_JOB_NAME": "test", "SLURM_NTASKS_PER_NODE": 1, "SLURM_NNODES": 2}
    return {key: str(value) for key, value in (numbers | job).items()}


def by_itself(script, output, port):
    os.execv(sys.executable, [sys.executable, script, output, "2", "1"])


def under_torchrun(script, output, port):
    from torch.distributed.run import main

    forked = ["--run-path", "--start-method=fork"]  # the ranks need not import torch again
    main(["--nproc-per-node=2", f"--master-port={port}", *forked, script, output, "2", "1"])


def as_slurm_task(script, output, port):
    sys.argv = [script, output, "1", "2"]
    runpy.run_path(script)


def start(launch, variables, *args):
    os.environ.update(variables)
    launch(*args)


@pytest.mark.parametrize(
    ("environment", "launch", "nodes"),
    [
        ("LightningEnvironment", by_itself, [{}]),
        ("TorchElasticEnvironment", under_torchrun, [{}]),
        ("SLURMEnvironment", as_slurm_task, [slurm_node(0), slurm_node(1)]),
    ],
)
def test_ranks_start_as_lightnings_do(tmp_path, environment, launch, nodes):
    script, output, port = tmp_path / "script.py", tmp_path / "result.pt", free_port()
    script.write_text(SCRIPT)
    shared = {"PYTHONPATH": str(Path(__file__).parents[2]), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    arguments = str(script), str(output), port
    processes = [server().Process(target=start, args=(launch, shared | node, *arguments)) for node in nodes]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    detected, ranks, got = torch.load(output)
    assert (detected, ranks) == (environment, 2)
    assert update_error(got, trained(Toy()), weights(Toy())) < 1e-4
