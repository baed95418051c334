"""A record as a Markdown page and a plot."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.rows import ROWS, Record, Result
from fp8lightning.app.tables import markdown_table

_UNITS = {"tokens_per_s": "tokens/s", "peak_gib": "GiB", "launch_s": "s"}
_COLORS = {"met": "tab:green", "no target": "tab:gray"}

Results = dict[str, list[Result]]


def page(record: Record, results: Results) -> str:
    setup = record["setup"]
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items() if version)
    rows = [_cells(ROWS[name].title, result) for name, row in results.items() for result in row]
    parts = [
        f"{setup['card']}; commit {setup['commit']}; {versions}. Medians of {setup['steps']} steps.",
        markdown_table(["Work", "Ours", "Peer", "Peer's figure", "Ratio", "Target", "Result"], rows),
    ]
    if splits := _splits(record):
        kinds = list(next(iter(splits.values())))
        rows = [
            [name, *(f"{split[kind]:.1f}" for kind in kinds), f"{sum(split.values()):.1f}"]
            for name, split in splits.items()
        ]
        parts.append(markdown_table(["Milliseconds of one Llama-1B step", *kinds, "total"], rows))
    return "\n\n".join([*parts, "![Ratios, and the step's time by kind](results.png)\n"])


def _cells(title: str, result: Result) -> list[str]:
    check = result.check

    def figure(record: Record) -> str:
        if record.get("stack", "").endswith("adamw"):
            return f"{record['step_ms']} ms"
        return f"{record[check.key]:,} {_UNITS[check.key]}" if check.key in record else ""

    ratio = f"{result.value:.2f}x" if result.value is not None and check.peer else ""
    bound = "at least" if check.key == "tokens_per_s" else "at most"
    target = f"{bound} {check.target}{'x' if check.peer else ''}" if check.target else ""
    return [
        title,
        figure(result.ours),
        _peer_name(result),
        figure(result.peer),
        ratio,
        target,
        result.verdict,
    ]


def _peer_name(result: Result) -> str:
    name = result.check.peer[0].split()[0].removeprefix("--stack=") if result.check.peer else ""
    return name + " (yardstick)" * result.peer.get("external", False)


def _splits(record: Record) -> dict[str, dict[str, float]]:
    cases = [case for case in record["cases"].values() if "split_ms" in case]
    return {" ".join([case["stack"], *case["overrides"][:1]]): case["split_ms"] for case in cases}


def plot(record: Record, results: Results, file: Path) -> None:
    speeds = [
        (f"{ROWS[name].title} / {_peer_name(result)}", result)
        for name, row in results.items()
        for result in row
        if result.check.key == "tokens_per_s" and result.value is not None
    ]
    splits = _splits(record)
    heights = [len(speeds) + 2, len(splits) + 2]
    figure = Figure(figsize=(11, 1.5 + 0.3 * sum(heights)), layout="constrained")
    figure.suptitle(f"{record['setup']['card']}, commit {record['setup']['commit']}")
    ratios, times = figure.subplots(2, height_ratios=heights)

    for place, (_, result) in enumerate(speeds):
        ratios.bar_label(
            ratios.barh(place, result.value, color=_COLORS.get(result.verdict, "tab:red")),
            fmt="%.2f",
            label_type="center",
        )
        if result.check.target:
            ratios.plot(result.check.target, place, "k|", markersize=16)
    ratios.set(title="Our speed over the peer's; a tick is the target", yticks=range(len(speeds)))
    ratios.set_yticklabels([label for label, _ in speeds])

    left = [0.0] * len(splits)
    for kind in next(iter(splits.values()), {}):
        widths = [split[kind] for split in splits.values()]
        times.barh(list(splits), widths, left=left, label=kind)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    if "floor" in splits:
        times.axvline(sum(splits["floor"].values()), color="black", linestyle=":")
    if splits:
        times.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    times.set(title="One Llama-1B step; the dotted line is the floor", xlabel="milliseconds")
    for axes in (ratios, times):
        axes.invert_yaxis()
    figure.savefig(file, dpi=110)
