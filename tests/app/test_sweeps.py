"""Hydra's multirun, on real processes, and comparing what it leaves."""

import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from fp8lightning.app import compare
from fp8lightning.app.errors import UserError
from tests.app.program import (
    ROOT,
    SMALL,
    TRAIN_PY,
    command,
    execute,
    losses,
    run,
    summary,
    wandb_records,
    write_text,
)


def test_each_job_of_a_sweep_on_two_ranks_stands_alone():
    options = [write_text(), "logger=wandb", "trainer.devices=2", "strategy=zero2", "output_dir=sweep"]
    output = execute(command("-m", *options, "optimizer.lr=0.01,-1,0.001"), status=1)
    assert "Invalid learning rate" in output and "Traceback" not in output
    assert sorted(path.name for path in Path("sweep").iterdir()) == ["0", "1", "2", "multirun.yaml"]
    assert not Path("sweep/1/summary.json").exists()
    run_ids = set()
    for job, lr in (("sweep/0", 0.01), ("sweep/2", 0.001)):
        ids, config, history = wandb_records(job)
        run_ids |= set(ids)
        assert len(list(Path(job).glob("wandb/offline-run-*"))) == 1
        assert config["optimizer"]["lr"] == lr and summary(job)["ranks"] == 2
        assert [row["train_loss"] for row in history if "train_loss" in row] == list(losses(job).values())
    assert len(run_ids) == 2

    table = execute([*TRAIN_PY, "compare", "sweep"]).splitlines()
    assert [cell.strip() for cell in table[3].split("|")[1:6]] == [
        *("sweep/2", "optimizer.lr=0.001", "4"),
        *(f"{summary('sweep/2')[key]:.4f}" for key in ("train_loss", "val_loss")),
    ]
    assert imread("sweep/comparison.png").std() > 0.05


def test_a_sweep_recipe_through_the_submitit_launcher():
    Path("mine").mkdir()
    Path("mine/seeds.yaml").write_text("hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}")
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=10"]
    execute(command("--recipes=mine", "recipe=seeds", *launcher, write_text(), "output_dir=sweep"))
    assert summary("sweep/0")["train_loss"] != summary("sweep/1")["train_loss"]


def test_under_torchrun_the_ranks_share_one_folder():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # As the default folder's time can differ from rank to rank.
    options = [write_text(), "strategy=fsdp", "trainer.devices=2", "output_dir=run${oc.env:RANK}"]
    execute([*torchrun, *local, str(ROOT / "train.py"), *SMALL, *options])
    assert summary("run0")["ranks"] == 2 and not list(Path("run1").iterdir())


def test_compare_keeps_names_as_text_and_leaves_out_unfinished_runs(capsys):
    run("runs/a", write_text())
    run("runs/b", write_text(), "seed=1")
    Path("runs/b").rename("runs/$b|^$")
    run("runs/c", write_text())
    Path("runs/c/summary.json").unlink()
    capsys.readouterr()
    compare.main(["runs", "--plot", "plot.svg"])
    printed = capsys.readouterr()
    assert (
        r"| runs/$b\|^$ | seed=1" in printed.out and "runs/c" not in printed.out and "runs/c" in printed.err
    )
    assert "$b|^$: seed=1" in Path("plot.svg").read_text()
    with pytest.raises(UserError, match="No finished run"):
        compare.main(["runs/c"])
