"""Compare fp8lightning with its peers on one GPU, each measurement in a fresh process.

It writes record.json, results.md and results.png to --out. Run again with the same --out, it keeps the
measurements that it has and takes the rest. The status is 0 if every target that it tried was met.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import report
from bench.options import sanity_problem
from bench.rows import ROWS, suits_yardstick

from fp8lightning.app.errors import exit_on_user_error, require
from fp8lightning.app.run_folder import write_json

FORMAT = 1
SCRIPTS = Path(__file__).resolve().parent
LIBRARIES = ("torch", "triton", "lightning", "transformers", "torchao", "flashoptim", "liger-kernel")


def describe_setup(options: argparse.Namespace) -> dict[str, Any]:
    def output(*words: str) -> str:
        try:
            return (
                subprocess.run(words, cwd=SCRIPTS, capture_output=True, text=True).stdout.strip() or "unknown"
            )
        except FileNotFoundError:
            return "unknown"

    versions = {
        name: next((d.version for d in metadata.distributions(name=name)), None) for name in LIBRARIES
    }
    card = output(
        "nvidia-smi", "--query-gpu=name,memory.total,power.limit,driver_version", "--format=csv,noheader"
    )
    return {
        "format": FORMAT,
        "card": "CPU, toy sizes" if options.toy else card.splitlines()[0],
        "versions": {"python": sys.version.split()[0], **versions},
        "commit": output("git", "describe", "--always", "--dirty", "--abbrev=12"),
        "steps": options.steps,
        "yardstick": bool(options.yardstick),
    }


def measure(case: str, options: argparse.Namespace) -> dict[str, Any]:
    """One case's record, or `{"error": ...}`."""
    words = [*shlex.split(case), f"--steps={options.steps}"]
    is_external = options.yardstick and suits_yardstick(case)
    if is_external:
        command = [sys.executable, str(options.yardstick), *(word for word in words if word != "--split")]
    else:
        command = [sys.executable, str(SCRIPTS / "benchmark.py"), *words, *["--toy"] * options.toy]
    with tempfile.TemporaryDirectory() as empty:
        cold = (
            {"TRITON_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty} if "--stack=launch" in words else {}
        )
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | cold)
    with (options.out / "log.txt").open("a", encoding="utf-8") as log:
        log.write(f"$ {shlex.join(command)}\n{done.stdout}{done.stderr}\n")
    records = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode or not records:
        errors = [line for line in done.stderr.splitlines() if "Error" in line]
        return {"error": (errors or [f"status {done.returncode}"])[-1][:160]}
    record = json.loads(records[-1])
    if is_external and (problem := sanity_problem(record["loss"], record["vocab"])):
        return {"error": problem}
    return record | {"external": bool(is_external)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmark"))
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each measurement")
    parser.add_argument(
        "--yardstick", type=Path, help="a peers.py to run for the stacks that it has, in place of ours"
    )
    parser.add_argument(
        "--toy", action="store_true", help="tiny sizes on the CPU: tests the benchmark, and no more"
    )
    options = parser.parse_args(arguments)

    with exit_on_user_error():
        require(
            not options.yardstick or options.yardstick.is_file(),
            f"--yardstick {options.yardstick} is not a file.",
        )
        setup, file = describe_setup(options), options.out / "record.json"
        require(
            setup["card"] != "unknown",
            "nvidia-smi finds no GPU. To try the benchmark without one, add --toy.",
        )
        record = (
            json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"setup": setup, "cases": {}}
        )
        require(
            record["setup"] == setup, f"{file} is of another card, release or commit. Choose another --out."
        )
    cases = record["cases"]
    options.out.mkdir(parents=True, exist_ok=True)
    for case in dict.fromkeys(case for name in options.rows for case in ROWS[name].cases()):
        if case not in cases or "error" in cases[case]:
            print(f"Measuring {case}", file=sys.stderr, flush=True)
            cases[case] = measure(case, options)
            write_json(file, record)

    results = {name: row.judge(cases) for name, row in ROWS.items() if set(row.cases()) <= set(cases)}
    page = report.page(record, results)
    (options.out / "results.md").write_text(page, encoding="utf-8")
    report.plot(record, results, options.out / "results.png")
    print(page)
    return (
        0
        if all(result.verdict in ("met", "no target") for name in options.rows for result in results[name])
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())
