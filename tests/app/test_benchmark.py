"""The benchmark at toy size: every stack runs and checks its loss, and the suite judges what it measured."""

import json
import math
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

from tests.app.program import ROOT


@pytest.fixture(autouse=True)
def _scripts_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")


@pytest.fixture
def measure(capsys):
    def run(case):
        with torch.compiler.set_stance("force_eager"):  # compiling for a CPU takes minutes
            import_module("benchmark").main([*case.split(), "--toy", "--steps=1"])
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


@pytest.mark.parametrize(
    ("shape", "stacks"),
    [
        (
            "",
            ["plugin", "bf16-eager", "torchao-tensorwise", "fp8lightning", "fp8lightning precision=fp8_lean"],
        ),
        ("--padded --recompute", ["bf16-compiled", "fp8lightning strategy.offload=true"]),
        ("--padded", ["fp8lightning", "fp8lightning precision=bf16 strategy=single data.pack=false"]),
        ("--model=gpt2-xl", ["plugin", "torchao-eager"]),
        ("--model=bert-large", ["plugin", "torchao-compiled"]),
        ("--model=vit-h", ["plugin", "torchao-eager"]),
        ("--model=handwritten", ["plugin-compiled", "torchao-eager"]),
    ],
)
def test_stacks_train_the_same_model_on_the_same_batches(measure, shape, stacks):
    first, *others = (measure(f"{shape} --stack {stack}") for stack in stacks)
    assert {"gpu", "tokens_per_s", "peak_gib", "first_step_s", "loss", "micro_batch", "seq_len"} <= set(first)
    for record in others:
        assert record["loss"] == pytest.approx(first["loss"], abs=0.02 if shape else 0.002)
        assert record["tokens_per_s"] > 0


def test_the_lean_recipe_keeps_its_activation_checkpointing():
    from bench.options import parse
    from bench.workloads import llama_overrides

    from fp8lightning.app.configs import compose

    for words, expected in ((["precision=fp8_lean"], True), (["--recompute"], True), ([], False)):
        assert compose(llama_overrides(parse("", [*words, "--toy"]), 1)).model.recompute is expected


def test_the_floor_and_the_optimizer(measure):
    split = measure("--stack=floor --split")["split_ms"]
    assert split["matmul"] > 0 and split["attention"] > 0 and split["optimizer"] == 0
    assert measure("--stack=fp8-adamw")["step_ms"] > 0


def test_a_ruined_run_is_not_timed(measure, capsys):
    with pytest.raises(SystemExit):
        measure("+model.config.initializer_range=1e-9 optimizer.lr=0")
    assert "The loss is 5.5452, where chance gives 5.5452" in capsys.readouterr().err
    assert import_module("bench.options").sanity_problem(math.nan, 256)


def test_every_case_of_the_suite_is_a_valid_command():
    from bench.options import LLAMAS, parse
    from bench.rows import ROWS

    from fp8lightning.app.configs import compose

    def tokens(case):
        options = parse("", shlex.split(case))
        return options.model, options.seq_len * options.micro_batch * options.accumulate

    for row in ROWS.values():
        assert len(set(map(tokens, row.cases()))) == 1, row.title
    cases = [parse("", shlex.split(case)) for row in ROWS.values() for case in row.cases()]
    for words in {(*LLAMAS[c.model], *c.overrides) for c in cases if c.stack == "fp8lightning"}:
        assert compose(["strategy=fsdp", *words]).model.config["model_type"] == "llama"


def test_checks_take_the_fastest_case_that_ran():
    from bench.rows import Check

    def record(speed, loss=5.0):
        return {"tokens_per_s": speed, "peak_gib": 10, "loss": loss, "external": False}

    cases = {
        "slow": record(120),
        "fast": record(150),
        "peer": record(100),
        "odd": record(900, 6),
        "big": {"error": "OOM"},
    }
    result = Check(["slow", "big", "fast"], ["peer"], 1.5).judge(cases)
    assert (result.value, result.verdict) == (1.5, "met")
    assert Check(["slow"], ["peer"], 1.5).judge(cases).verdict == "missed"
    assert Check(["fast"], ["peer"], 0.5, "peak_gib").judge(cases).verdict == "missed"
    assert Check(["fast"], ["big"], 1).judge(cases).verdict == "the peer failed: OOM"
    assert Check(["odd"], ["peer"], 1).judge(cases).verdict.startswith("losses differ")


def test_the_suite_records_judges_and_draws(capsys):
    # An external peer that reports a speed of 1 token a second, in more memory than any machine has.
    Path("peers.py").write_text(
        "import json, sys\n"
        "assert sys.argv[1:] == ['--stack=torchao-tensorwise', '--steps=1']\n"
        "print(json.dumps({'tokens_per_s': 1, 'peak_gib': 1e6, 'loss': 5.6, 'vocab': 256}))\n"
    )
    suite = import_module("benchmark_suite")
    arguments = ["--toy", "--steps=1", "--out=out", "--yardstick=peers.py", "--rows", "basic"]
    assert suite.main(arguments) == 0
    record = json.loads(Path("out/record.json").read_text())
    assert record["setup"]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    ours = record["cases"]["--stack=fp8lightning --split"]
    page = Path("out/results.md").read_text()
    assert (
        f"{ours['tokens_per_s']:.2f}x" in page and "at least 1.15x" in page and ours["split_ms"]["matmul"] > 0
    )
    assert imread("out/results.png").std() > 0.05

    # A second run measures nothing again, and fails on a missed target.
    record["cases"]["--stack=torchao-tensorwise --split"]["tokens_per_s"] = ours["tokens_per_s"]
    Path("out/record.json").write_text(json.dumps(record))
    assert suite.main(arguments) == 1 and "missed" in Path("out/results.md").read_text()
    with pytest.raises(SystemExit):
        suite.main([*arguments, "--steps=2"])
    assert "Choose another --out" in capsys.readouterr().err
