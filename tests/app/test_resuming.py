"""The same command continues a run, and a changed one is refused."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from fp8lightning.app.errors import UserError
from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.tokenizer import byte_tokenizer
from tests.app.program import (
    Crash,
    CrashAt,
    assert_same_weights,
    command,
    execute,
    losses,
    run,
    snapshot,
    summary,
    wandb_records,
    write_pairs,
    write_text,
)
from tests.distributed.ranks import RankFailedError, on_ranks

DROPOUT = "+model.config.attention_dropout=0.1"


def test_a_crash_at_any_micro_batch_ends_with_the_same_bits():
    options = [
        *write_pairs(),
        DROPOUT,
        "data.batch_size=9",
        "data.micro_batch_size=5",
        "trainer.max_steps=-1",
    ]
    options += ["trainer.max_epochs=2", "checkpoint.every_n_steps=1", "validation.every_n_steps=2"]
    steps = run("unbroken", *options)["steps"]
    for batches in range(1, 2 * steps + 1):
        with pytest.raises(Crash):
            run(f"broken{batches}", *options, callbacks=[CrashAt(batches)])
        run(f"broken{batches}", *options)
        assert_same_weights("unbroken", f"broken{batches}")
        for name in ("train_loss", "val_loss"):
            assert losses(f"broken{batches}", name) == losses("unbroken", name)
    assert [path.name for path in Path("unbroken/checkpoints").iterdir() if path.suffix != ".ckpt"] == []
    assert len(RunFolder("unbroken").saved_checkpoints()) == 2


def test_a_kill_after_the_last_checkpoint_loses_no_result():
    expected = run("run", path := write_text(), "export=true")
    Path("run/summary.json").unlink()
    shutil.rmtree("run/model")
    assert run("run", path, "export=true") == expected
    assert Path("run/model/model.safetensors").exists()


def interrupt(words, number, when):
    """Send a signal to the program's first process alone, and wait until all its ranks are gone."""
    job = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    while not when():
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.01)
    job.send_signal(number)
    return job.communicate()[0], job.returncode


def test_sigkill_and_sigterm_continue_the_same_wandb_run_to_the_same_bits():
    options = [
        write_text(),
        DROPOUT,
        "trainer.max_steps=80",
        "logger=wandb",
        "trainer.enable_progress_bar=false",
    ]
    folder = RunFolder("broken")
    often = command(*options, "output_dir=broken", "checkpoint.every_n_steps=2")
    interrupt(often, signal.SIGKILL, folder.saved_checkpoints)
    killed_at = folder.saved_checkpoints()[-1]
    output, status = interrupt(often, signal.SIGTERM, lambda: max(folder.saved_checkpoints()) > killed_at)
    assert status == 143 and f"Resuming {killed_at}" in output and "Traceback" not in output
    assert not folder.summary_file.exists()

    run("broken", *options)
    run("unbroken", *options)
    assert_same_weights("unbroken", "broken")
    assert losses("broken") == losses("unbroken")
    (ids, _, history), (_, _, expected) = wandb_records("broken"), wandb_records("unbroken")
    assert len(ids) >= 2 and len(set(ids)) == 1
    rates, all_rates = (
        {r["trainer/global_step"]: r["lr"] for r in rows if "lr" in r} for rows in (history, expected)
    )
    # SIGKILL may take W&B's last rows with it.
    assert rates.items() <= all_rates.items()
    assert set(rates) >= set(range(int(killed_at.stem.removeprefix("step-")) + 1, 81))


def test_sigterm_saves_the_step_that_it_arrives_in():
    class Terminate(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run("run", write_text(), "data.micro_batch_size=2", callbacks=[Terminate()])
    assert [path.name for path in RunFolder("run").saved_checkpoints()] == ["step-00000002.ckpt"]
    assert signal.getsignal(signal.SIGTERM) == before


class TerminateRankOne(TorchDispatchMode, Callback):
    """Sends SIGTERM to one rank in the second step, and records the collectives between micro-batches."""

    def __init__(self):
        super().__init__()
        self.collectives = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.collectives.append(str(function))
        return function(*args, **kwargs or {})

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 2:
            if trainer.global_rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            self.__enter__()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 3:
            self.__exit__(None, None, None)


def terminated_on_one_rank(folder):
    os.chdir(folder)
    callback = TerminateRankOne()
    with pytest.raises(SystemExit, match="143"):
        options = ["data.path=corpus.txt", "trainer.devices=2", "data.micro_batch_size=1"]
        run("run", *options, callbacks=[callback])
    return callback.collectives


def test_sigterm_on_one_rank_stops_all_with_no_collective_between_micro_batches(tmp_path):
    write_text()
    # Lightning would broadcast a flag there, and wait for the GPU to read it.
    assert on_ranks(2, terminated_on_one_rank, tmp_path) == [[], []]
    assert [path.name for path in RunFolder("run").saved_checkpoints()] == ["step-00000002.ckpt"]


def terminated_before_the_first_step(folder):
    class Terminate(Callback):
        def on_sanity_check_start(self, trainer, module):
            os.kill(os.getpid(), signal.SIGTERM)

    os.chdir(folder)
    run("run", "data.path=corpus.txt", "+trainer.num_sanity_val_steps=1", callbacks=[Terminate()])


def test_sigterm_before_the_first_step_ends_the_rank_at_once(tmp_path):
    write_text()
    # Lightning's handler would train on, and then exit with the status of a finished run.
    with pytest.raises(RankFailedError, match=rf"exit codes \[{-signal.SIGTERM}\]"):
        on_ranks(1, terminated_before_the_first_step, tmp_path)


def test_a_run_moves_from_one_rank_to_two_sharded_ones_and_back():
    # Unequal examples, an odd batch, and a last step of one example, which leaves a rank with none.
    options = [*write_pairs(), "validation.tokens=0", "precision=fp32", "optimizer=sgd", "optimizer.lr=0.02"]
    options += [
        "data.batch_size=5",
        "trainer.max_steps=-1",
        "trainer.max_epochs=12",
        "checkpoint.every_n_steps=2",
    ]
    run("unbroken", *options)
    with pytest.raises(Crash):
        run("moved", *options, callbacks=[CrashAt(3)])
    folder = RunFolder("moved")
    two = command(
        *options, "output_dir=moved", "trainer.devices=2", "strategy=fsdp", "data.micro_batch_size=2"
    )
    output, status = interrupt(two, signal.SIGTERM, lambda: max(folder.saved_checkpoints()).is_dir())
    assert status == 143 and "Traceback" not in output, output
    shutil.copytree("moved", "stayed")

    run("moved", *options)
    execute([word.replace("=moved", "=stayed") for word in two])
    for name in ("moved", "stayed"):
        assert losses(name) == pytest.approx(losses("unbroken"), rel=1e-4)
        assert_same_weights("unbroken", name, 1e-4)


def test_changed_settings_are_refused_by_name_and_nothing_is_touched():
    path = write_text()
    run("run", path, "export=true")
    before = snapshot("run")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["cat"])
    tokenizer.save_pretrained("other")
    for change in (
        *(
            "seed=1",
            "model.config.hidden_size=128",
            "optimizer.lr=0.5",
            "schedule.decay=linear",
            "lora.rank=2",
        ),
        *("precision.fast_accum=all", "strategy.reduce_dtype=bf16", "trainer.gradient_clip_val=2"),
        *("data.seq_len=16", "data.batch_size=8", "validation.tokens=64", "data.tokenizer=other"),
        write_text("other.txt", seed=1),
    ):
        with pytest.raises(UserError, match=f"(?s)other settings.*{change.partition('=')[0]}"):
            run("run", path, "trainer.max_steps=8", change)
    run("run", path, "export=true")  # finished already
    assert snapshot("run") == before
    output = execute(command(path, "output_dir=run", "optimizer.lr=0.5"), status=1)
    assert "optimizer.lr: was 0.003, now 0.5" in output and snapshot("run") == before

    write_text(seed=2)
    with pytest.raises(UserError, match=r"tokens of data\.path"):
        run("run", path)


def test_a_run_goes_on_with_more_steps_a_moved_corpus_and_less_memory():
    run("run", write_text(), "export=true")
    first = losses("run")
    (half_saved := Path("run/checkpoints/.step-00000005.ckpt.partial")).mkdir()
    Path("corpus.txt").rename("moved.txt")
    run(
        "run",
        "data.path=moved.txt",
        "trainer.max_steps=6",
        "data.micro_batch_size=1",
        "precision.recompute_mlp=true",
    )
    assert summary("run")["steps"] == 6 and first.items() < losses("run").items()
    assert not half_saved.exists()


def test_a_run_that_never_stepped_can_be_corrected():
    with pytest.raises(UserError, match="nothing_like_this"):
        run("run", write_text(), "precision.exclude=[nothing_like_this]")
    assert run("run", write_text())["steps"] == 4


def test_foreign_busy_and_newer_folders_are_refused():
    Path("mine/model").mkdir(parents=True)
    with pytest.raises(UserError, match="holds model but is not a run"):
        run("mine", write_text())
    with RunFolder("busy").claimed(), pytest.raises(UserError, match="Another job is running"):
        run("busy", write_text())
    Path("busy/run.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="has format version 99"):
        run("busy", write_text())
