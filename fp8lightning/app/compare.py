"""Comparing finished runs in a table and a plot of loss, speed and memory."""

__lazy_modules__ = ["matplotlib", "matplotlib.figure"]

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from fp8lightning.app.errors import as_user_error, require
from fp8lightning.app.run_folder import RunFolder, flatten
from fp8lightning.app.tables import markdown_table

# Each column's heading, its key in summary.json, its unit and its format.
_MEASURES = (
    ("steps", "steps", 1, ".0f"),
    ("train loss", "train_loss", 1, ".4f"),
    ("val loss", "val_loss", 1, ".4f"),
    ("tokens/s", "tokens_per_s", 1, ",.0f"),
    ("peak GiB", "peak_memory_bytes", 2**30, ".2f"),
)


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    curves: dict[str, list[list[float]]]

    def measure(self, key: str, unit: int) -> float:
        value = self.summary.get(key)
        return float("nan") if value is None else value / unit


def find_runs(folders: list[Path]) -> list[Run]:
    """The finished runs in or below the folders. Unfinished ones are named on stderr."""
    runs = {}
    for folder in folders:
        require(folder.is_dir(), f"{folder} is not a folder.")
        # By length first, so that job 10 follows job 9.
        for file in sorted(folder.rglob("run.json"), key=lambda path: (len(str(path)), path)):
            run = RunFolder(file.parent)
            record = run.record()
            if summary := run.read(run.summary_file):
                settings = _settings_of(record)
                runs[run.path] = Run(file.parent, settings, summary, run.read(run.losses_file))
            else:
                print(f"Left out, as it has not finished: {file.parent}", file=sys.stderr)
    require(runs, f"No finished run is in {', '.join(map(str, folders))}. Name an output_dir.")
    return list(runs.values())


def _settings_of(record: dict[str, Any]) -> dict[str, Any]:
    settings = flatten(record["settings"]) | record["settings"]["groups"]
    return {key: value for key, value in settings.items() if not key.startswith(("output_dir", "groups."))}


def labels(runs: list[Run]) -> list[str]:
    """What sets each run apart. Where the runs differ in a group's option, that stands for its keys."""
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))

    def varies(key: str, among: list[Run]) -> bool:
        return len({repr(run.settings.get(key)) for run in among}) > 1

    def is_news(key: str) -> bool:
        group = key.partition(".")[0]
        if group == key:
            return varies(key, runs)
        alike = (
            [other for other in runs if other.settings.get(group) == run.settings.get(group)] for run in runs
        )
        return any(varies(key, among) for among in alike)

    shown = sorted(filter(is_news, keys))
    return [" ".join(f"{key}={run.settings[key]}" for key in shown if key in run.settings) for run in runs]


def table(runs: list[Run]) -> str:
    rows = [
        [str(run.folder), label, *(format(run.measure(key, unit), form) for _, key, unit, form in _MEASURES)]
        for run, label in zip(runs, labels(runs), strict=True)
    ]
    return markdown_table(["run", "settings", *(heading for heading, *_ in _MEASURES)], rows)


def plot(runs: list[Run], file: Path) -> None:
    names = [
        f"{run.folder.name}: {label}".rstrip(": ") for run, label in zip(runs, labels(runs), strict=True)
    ]
    colors = [f"C{index}" for index in range(len(runs))]
    with rc_context({"text.parse_math": False}):  # a $ in a path is text
        figure = Figure(figsize=(15, max(4.5, 0.35 * len(runs))), layout="constrained")
        loss, speed, memory = figure.subplots(1, 3, width_ratios=[2, 1, 1])
        for run, color in zip(runs, colors, strict=True):
            for name, style in (("train_loss", "-"), ("val_loss", "o")):
                if points := run.curves.get(name):
                    loss.plot(*zip(*points, strict=True), style, color=color)
        loss.set(title="Loss: training (lines) and validation (dots)", xlabel="step")
        for axes, (heading, key, unit, form) in zip((speed, memory), _MEASURES[-2:], strict=True):
            bars = axes.barh(range(len(runs)), [run.measure(key, unit) for run in runs], color=colors)
            axes.bar_label(bars, fmt=f"{{:{form}}}", padding=2)
            axes.set(title=heading, yticks=range(len(runs)), yticklabels=names if axes is speed else [])
            axes.margins(x=0.25)
            axes.invert_yaxis()
        with as_user_error(f"Cannot write {file}"):
            figure.savefig(file, dpi=110)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("train.py compare", description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="runs, or folders that hold runs")
    parser.add_argument("--plot", type=Path, help="default: comparison.png in the first folder")
    options = parser.parse_args(arguments)
    runs = find_runs(options.folders)
    print(table(runs))
    file = options.plot or options.folders[0] / "comparison.png"
    plot(runs, file)
    print(f"\nPlot: {file}")
