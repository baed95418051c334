"""Checkpoints resume exactly, reshard, and are never seen half written."""

import os
import pickle
import resource
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from fp8lightning import FP8AdamW
from fp8lightning.distributed import atomic, consolidate
from fp8lightning.distributed.checkpoint import FORMAT_KEY, load_whole, locate, save_file
from tests.distributed.ranks import RankFailedError, on_ranks, server
from tests.distributed.toys import (
    ADAMW,
    SGD,
    Toy,
    assert_same,
    fit,
    loader,
    rank,
    strategy_for,
    trainer_for,
    update_error,
    weights,
)

FP8_ADAMW = partial(FP8AdamW, lr=1e-2)


def odd_model(optimizer=FP8_ADAMW, dtype=torch.float32, seed=0):
    """Its 67 x 65 matrices get FP8 state, and split evenly over no number of ranks."""
    return Toy(optimizer, width=65, inner=67, seed=seed).to(dtype)


def save_after_two_steps(path, stage, build=odd_model, **options):
    model = build()
    trainer = fit(model, strategy_for(stage, **options), steps=2, accumulate=2)
    trainer.save_checkpoint(path)
    return model, trainer


def two_more_steps(model, strategy, path):
    trainer = trainer_for(strategy, accumulate_grad_batches=2, max_epochs=2)
    trainer.fit(model, loader(2, 2), ckpt_path=path, weights_only=True)
    assert trainer.global_step == 4
    return weights(model)


def resume_and_run_unbroken(folder, cases):
    for index, (stage, optimizer, dtype, options) in enumerate(cases):
        build, path = partial(odd_model, optimizer, dtype), folder / f"{index}.ckpt"
        save_after_two_steps(path, stage, build, **options)
        resumed = two_more_steps(build(seed=1), strategy_for(stage, **options), path)
        unbroken = build()
        fit(unbroken, strategy_for(stage, **options), steps=2, accumulate=2, max_epochs=2)
        assert_same(resumed, weights(unbroken), cases[index])


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_on_the_same_ranks_is_bit_exact(tmp_path, ranks):
    cases = [(stage, FP8_ADAMW, torch.float32, {}) for stage in (0, 3)[:ranks]]
    cases += [
        (3, FP8_ADAMW, torch.bfloat16, {"offload": True, "reduce_dtype": torch.float8_e4m3fn}),
        (2, ADAMW, torch.bfloat16, {"offload": True, "accumulate_dtype": torch.float16}),
        (1, partial(torch.optim.NAdam, lr=1e-2), torch.float32, {}),
    ]
    on_ranks(ranks, resume_and_run_unbroken, tmp_path, cases)


def save_only(path, stage, **options):
    model, trainer = save_after_two_steps(path, stage, **options)
    return weights(model), trainer.strategy.full_state_dict()


def load_and_save(source, target, stage, **options):
    """The checkpoint is at its last epoch, so the Trainer loads everything and takes no step."""
    trainer = trainer_for(strategy_for(stage, **options))
    trainer.fit(odd_model(seed=1), loader(2), ckpt_path=source, weights_only=True)
    trainer.save_checkpoint(target)


def tensors_of(path):
    checkpoint = load_whole(path)
    state = checkpoint["optimizer_states"][0]["state"]
    flat = {f"{index}.{name}": value for index, entries in state.items() for name, value in entries.items()}
    return flat | checkpoint["state_dict"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder that two ranks wrote, and the weights that they had."""
    path = tmp_path_factory.mktemp("saved") / "two.ckpt"
    (trained, full), (_, others) = on_ranks(2, save_only, path, 3)
    assert_same(full, trained)
    assert others == {} and full["head.weight"] is full["embed.weight"]
    return path, trained


def test_every_bit_survives_other_ranks_and_stages(saved, tmp_path):
    source, trained = saved
    wanted = tensors_of(source)
    assert_same({key: wanted[key] for key in trained}, trained)
    assert any(value.dtype == torch.float8_e4m3fn for value in wanted.values())
    for index, (ranks, stage, options) in enumerate(
        [(3, 1, {}), (2, 0, {}), (4, 2, {"replicas": 2}), (1, 3, {}), (3, 3, {"offload": True})]
    ):
        target = tmp_path / f"{index}.ckpt"
        on_ranks(ranks, load_and_save, source, target, stage, **options)
        assert target.is_dir() == (ranks > 1 and stage > 0)
        assert_same(tensors_of(target), wanted, (ranks, stage))
        source = target


def continue_from(path, stage, optimizer):
    return two_more_steps(odd_model(optimizer, seed=1), strategy_for(stage), path)


def test_training_continues_from_a_plain_lightning_checkpoint(tmp_path):
    model = odd_model(SGD)
    fit(model, steps=2, accumulate=2).save_checkpoint(tmp_path / "plain.ckpt")
    wanted = two_more_steps(odd_model(SGD), "auto", tmp_path / "plain.ckpt")
    got = on_ranks(3, continue_from, tmp_path / "plain.ckpt", 3, SGD)[0]
    assert update_error(got, wanted, weights(model)) < 1e-4


def test_the_command_writes_a_file_that_plain_lightning_loads(saved, tmp_path):
    source, trained = saved
    file = tmp_path / "whole.ckpt"
    subprocess.run([sys.executable, "-m", consolidate.__name__, source, file], check=True)
    assert_same(tensors_of(file), tensors_of(source))
    assert_same(weights(Toy.load_from_checkpoint(file, width=65, inner=67, weights_only=True)), trained)


def test_the_command_refuses_to_overwrite_and_explains_a_missing_folder(saved, tmp_path, capsys):
    for arguments, message in [
        ((saved[0], saved[0]), "exists"),
        ((tmp_path / "no", tmp_path / "x"), "no checkpoint"),
    ]:
        with pytest.raises(SystemExit):
            consolidate.main([str(argument) for argument in arguments])
        assert message in capsys.readouterr().err
    consolidate.main([str(saved[0]), str(tmp_path / "model.ckpt"), "--model-only"])
    assert "optimizer_states" not in torch.load(tmp_path / "model.ckpt")


def damaged_copy(source, target, name, change):
    target.mkdir()
    for file in source.iterdir():
        (target / file.name).write_bytes(file.read_bytes())
    (target / name).write_bytes(change((target / name).read_bytes()))
    return target


def test_damaged_and_unknown_checkpoints_are_refused(saved, tmp_path):
    with pytest.raises(OSError, match="cut short"):
        load_whole(damaged_copy(saved[0], tmp_path / "short", "__1_0.distcp", lambda data: data[:-10]))
    with pytest.raises(pickle.UnpicklingError, match="no place there"):
        load_whole(
            damaged_copy(saved[0], tmp_path / "object", ".metadata", lambda _: pickle.dumps(partial(int)))
        )
    with pytest.raises(ValueError, match="no checkpoint of"):
        load_whole(tmp_path)
    assert load_whole(saved[0])[FORMAT_KEY] == 1
    torch.save({FORMAT_KEY: 2}, tmp_path / "newer.ckpt")
    with pytest.raises(ValueError, match="format version 2"):
        load_whole(tmp_path / "newer.ckpt")


def save_onto_a_full_disk(path, stage, full_rank):
    _, trainer = save_after_two_steps(path, stage)
    before = tensors_of(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank() == full_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    with pytest.raises(OSError, match=r"Could not save.*File too large"):
        trainer.save_checkpoint(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert_same(tensors_of(path), before)


@pytest.mark.parametrize(("ranks", "full_rank"), [(1, 0), (2, 1)])
def test_a_full_disk_leaves_the_last_checkpoint_and_no_litter(tmp_path, ranks, full_rank):
    on_ranks(ranks, save_onto_a_full_disk, tmp_path / "last.ckpt", 3, full_rank)
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]


def overwrite_and_die(path, folder, dying_event, can_exchange):
    """Replace `path` by generation 2, and be killed just before the n-th change to the file system."""
    events = iter(range(1000))

    def die_on_cue(event, _):
        if (
            event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
            and next(events) == dying_event
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    if not can_exchange:
        atomic._exchange = lambda *_: False  # as on NFS
    sys.addaudithook(die_on_cue)
    write_generation(path, folder, 2)


def write_generation(path, folder, generation):
    if not folder:
        return save_file({"generation": generation}, path)
    with atomic.replacing(path) as draft:
        draft.mkdir()
        for name in ("first", "second"):
            (draft / name).write_text(str(generation))


@pytest.mark.parametrize(("folder", "can_exchange"), [(False, True), (True, True), (True, False)])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint(tmp_path, folder, can_exchange):
    def generation_in(path):
        if not folder:
            return torch.load(path)["generation"]
        (generation,) = {int((path / name).read_text()) for name in ("first", "second")}
        return generation

    seen = []
    for dying_event in range(100):
        path = tmp_path / str(dying_event) / "last.ckpt"
        write_generation(path, folder, 1)
        code = run_forked(overwrite_and_die, path, folder, dying_event, can_exchange)
        seen.append(generation_in(locate(path)))
        assert all(generation_in(other) in (1, 2) for other in path.parent.glob("*.ckpt"))
        write_generation(path, folder, 3)  # the next save clears up
        assert generation_in(path) == 3 and list(path.parent.iterdir()) == [path]
        if code == 0:
            break
    assert code == 0 and seen == sorted(seen) and seen.count(1) > 1 and seen.count(2) > 1


def run_forked(function, *args):
    process = server().Process(target=function, args=args)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode


class DiesWhenSaved:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def die_while_saving(path):
    model, trainer = save_after_two_steps(path, 3)
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(last=DiesWhenSaved())
    trainer.save_checkpoint(path)


def test_a_kill_after_the_shards_are_written_leaves_the_last_checkpoint(saved, tmp_path):
    with pytest.raises(RankFailedError, match="-9"):
        on_ranks(2, die_while_saving, tmp_path / "last.ckpt")
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["last.ckpt"]
    assert_same(tensors_of(tmp_path / "last.ckpt"), tensors_of(saved[0]))


def keep_best_and_test(folder):
    callback = ModelCheckpoint(folder, monitor="loss", save_last=True)
    trainer = trainer_for(strategy_for(2), callbacks=[callback], enable_checkpointing=True, max_epochs=3)
    model = Toy()
    trainer.fit(model, loader(2), loader(1))
    loss = trainer.test(model, loader(1), ckpt_path="best", verbose=False)[0]["loss"]
    assert loss == callback.best_model_score.item()
    return Path(callback.best_model_path).name


def test_model_checkpoint_keeps_and_removes_folders(tmp_path):
    best = on_ranks(2, keep_best_and_test, tmp_path)[0]
    assert {path.name for path in tmp_path.iterdir()} == {best, "last.ckpt"}
