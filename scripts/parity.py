"""Does FP8 train as well as high precision? One base model, continued under each variant on the same batches.

    python scripts/parity.py runs/parity
    python scripts/parity.py runs/smol model=smollm2_135m --variants defaults,fp8_head

Words with "=" are train.py's overrides. A new model is first trained in high precision; a pretrained one is
its own base. Each continuation runs once for each data order. A variant passes if its held-out loss is, on
average, at most the tolerance above high precision's. The exit status is 1 if one that --variants names does
not pass, or without that option if the defaults do not.

Finished runs in the folder are reused. After changing a variant's code, delete its subfolder.
"""

import argparse
import hashlib
import json
import math
import platform
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import PretrainedConfig

from fp8lightning.app.configs import compose
from fp8lightning.app.data.batches import Batches
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.data.split import Sequences
from fp8lightning.app.errors import as_user_error, exit_on_user_error, require, require_choice
from fp8lightning.app.launch import launch
from fp8lightning.app.libraries import quiet_libraries, set_library_defaults
from fp8lightning.app.model import build_model, folder_digest, load_config
from fp8lightning.app.module import mean_loss
from fp8lightning.app.run_folder import RunFolder, write_json
from fp8lightning.app.settings import Settings
from fp8lightning.app.tables import markdown_table
from fp8lightning.app.tokenizer import load_tokenizer
from fp8lightning.app.trainer import device_type

FORMAT = 2
REFERENCE = "reference"
VARIANTS = {
    "defaults": ["precision=fp8"],
    "fp8_adam_only": ["precision=fp8", "precision.exclude=['*']"],
    "fp8_matmuls_only": ["precision=fp8", "precision.fp8_optimizer=false"],
    "fp8_head": ["precision=fp8", "precision.keep_ends=false"],
    "fp8_head_backward": ["precision=fp8", "+precision.fp8_head_backward=true"],
    "e4m3_gradients": ["precision=fp8", "precision.grad_format=e4m3"],
    "fast_accum_all": ["precision=fp8", "precision.fast_accum=all"],
    "fast_accum_none": ["precision=fp8", "precision.fast_accum=none"],
    "torchao": ["precision=fp8_torchao"],
    "torchao_rowwise": ["precision=fp8_torchao", "precision.scaling=rowwise"],
    "transformer_engine": ["precision=fp8_te"],
    **{
        f"reduce_{dtype}": [
            "precision=fp8",
            "strategy=zero2",
            "trainer.devices=2",
            f"strategy.reduce_dtype={dtype}",
        ]
        for dtype in ("fp32", "bf16", "fp16", "fp8")
    },
}
QUIET = [
    "logger=none",
    "trainer.log_every_n_steps=1",
    "validation.every_n_steps=1000000000",
    "checkpoint.keep=1",
]


def obstacle(variant: str, device: str) -> str | None:
    """Why the variant cannot run here, or would show nothing."""
    if device == "cpu" and variant.startswith(("fast_accum", "transformer_engine")):
        return "needs a GPU"
    if variant == "transformer_engine" and not find_spec("transformer_engine"):
        return "not installed"
    if variant.startswith("reduce_") and device == "cuda" and torch.cuda.device_count() < 2:
        return "needs two GPUs"
    return None


def settings_of(*overrides: str) -> Settings:
    with as_user_error("Cannot read the settings"):
        return compose([*QUIET, *overrides, "export=true"])


def continued_from(model: Path, settings: Settings) -> Settings:
    settings.model.name, settings.model.config, settings.model.meta_init = str(model), {}, False
    return settings


def train(settings: Settings, folder: Path) -> RunFolder:
    settings.output_dir, run = str(folder.absolute()), RunFolder(folder)
    record, steps = run.record(), settings.trainer["max_steps"]
    # train.py would continue a shorter run, whose learning rate has already decayed, and keep a longer one.
    if record.get("trained"):
        before = record["settings"]["trainer"]["max_steps"]
        require(
            before == steps,
            f"{folder} holds a run of {before} steps, not {steps}. Restore that, or name another folder.",
        )
    launch(settings)
    return run


def held_out_loss(settings: Settings, folder: Path) -> float:
    """In fp32, so it is what training achieved, without FP8's noise at inference. `folder` remembers it."""
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    data, model = prepare_data(settings, tokenizer, config), settings.model
    weights = [model.name, model.config, folder_digest(model.name)]
    text = [data.digests, settings.data.seq_len, settings.validation.tokens]
    file = (
        folder / "held_out" / f"{hashlib.sha256(json.dumps([weights, text]).encode()).hexdigest()[:24]}.json"
    )
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, evaluate(settings, config, data.validation))
    return json.loads(file.read_text(encoding="utf-8"))


@torch.no_grad()
def evaluate(settings: Settings, config: PretrainedConfig, held_out: Sequences) -> float:
    device, size = device_type(settings), settings.data.micro_batch_size
    model = build_model(settings, config).to(device).eval()
    total, targets = 0.0, 0
    for batch in Batches(
        held_out, range(math.ceil(len(held_out) / size)), size, settings.data.seq_len, epochs=1
    ):
        batch["input_ids"], batch["labels"] = batch["input_ids"].to(device), batch["labels"].to(device)
        total += mean_loss(model, batch).item() * batch["targets"]
        targets += batch["targets"]
    return total / targets


def measure(options: argparse.Namespace) -> dict[str, Any]:
    given = settings_of(*options.overrides)
    require(given.validation.tokens, "Parity is judged on held-out text: set validation.tokens above 0.")
    device = device_type(given)
    high = "precision=bf16" if device == "cuda" else "precision=fp32"
    base = None
    if not given.model.name:  # at a constant rate, so that the continuation has the decay still to come
        words = [high, f"trainer.max_steps={options.base_steps}", "schedule.decay=constant"]
        base = train(settings_of(*options.overrides, *words), options.folder / "base").model

    def continuation(words: list[str], order: int) -> Settings:
        settings = settings_of(*options.overrides, *words, f"trainer.max_steps={options.steps}")
        settings.seed += order  # other batches than the base has seen; the held-out text ignores the seed
        return continued_from(base, settings) if base else settings

    def result(name: str, words: list[str], order: int) -> dict[str, Any]:
        run = train(continuation(words, order), options.folder / name / f"order-{order}")
        return {
            "loss": held_out_loss(continued_from(run.model, continuation([high], 0)), options.folder),
            "loss_as_run": run.read(run.summary_file)["val_loss"] or math.nan,
            "train_loss": [loss or math.nan for _, loss in run.read(run.losses_file)["train_loss"]],
        }

    runs, skipped = {}, {}
    # Their own validation runs in FP8, which gives the gap as run.
    in_fp8 = {name: [*VARIANTS[name], "precision.fp8_eval=true"] for name in options.variants}
    for name, words in {REFERENCE: [high], **in_fp8}.items():
        if reason := obstacle(name, device):
            skipped[name] = reason
        else:
            runs[name] = [result(name, words, order) for order in range(1, options.orders + 1)]
    return {
        "format": FORMAT,
        "device": torch.cuda.get_device_name() if device == "cuda" else f"CPU ({platform.machine()})",
        "torch": torch.__version__,
        "overrides": options.overrides,
        "base_steps": options.base_steps if base else 0,
        "steps": options.steps,
        "tokens_per_step": given.data.batch_size * given.data.seq_len,
        "base_loss": held_out_loss(continuation([high], 0), options.folder),
        "runs": runs,
        "skipped": skipped,
    }


def gaps(record: dict[str, Any], name: str, key: str = "loss") -> list[float]:
    """For each data order, against the reference on the same batches."""
    pairs = zip(record["runs"][name], record["runs"][REFERENCE], strict=True)
    return [run[key] / reference[key] - 1 for run, reference in pairs]


def passes(record: dict[str, Any], name: str, tolerance: float) -> bool:
    return fmean(gaps(record, name)) <= tolerance


def table(record: dict[str, Any], tolerance: float) -> str:
    rows = [["(the base)", f"{record['base_loss']:.4f}"]]
    for name, runs in record["runs"].items():
        rows.append([name, f"{fmean(run['loss'] for run in runs):.4f}"])
        if name != REFERENCE:
            rows[-1] += [
                f"{fmean(gaps(record, name)):+.3%}",
                ", ".join(f"{gap:+.3%}" for gap in gaps(record, name)),
                f"{fmean(gaps(record, name, 'loss_as_run')):+.3%}",
                "yes" if passes(record, name, tolerance) else "no",
            ]
    rows += [[name, why] for name, why in record["skipped"].items()]
    headings = ["Variant", "Held-out loss", "Gap", "By order", "Gap as run", "Passes"]
    return markdown_table(headings, [row + [""] * (len(headings) - len(row)) for row in rows])


def plot(record: dict[str, Any], tolerance: float, file: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, bars = figure.subplots(1, 2)
    names = [name for name in record["runs"] if name != REFERENCE]
    for name, (run, *_) in record["runs"].items():
        style = {"color": "black", "linestyle": ":", "zorder": 3} if name == REFERENCE else {"linewidth": 1}
        curves.plot(range(1, len(run["train_loss"]) + 1), run["train_loss"], **style)
    curves.set(xlabel="step", ylabel="training loss, first order (dotted: high precision)")
    colors = [line.get_color() for line in curves.lines[1:]]
    bars.barh(names, [100 * fmean(gaps(record, name)) for name in names], color=colors)
    for name in names:
        bars.plot([100 * gap for gap in gaps(record, name)], [name] * len(record["runs"][name]), "k.")
    bars.axvline(100 * tolerance, color="0.6", zorder=0)
    bars.set(xlabel="held-out loss above high precision's (%); dots: orders; line: tolerance")
    bars.invert_yaxis()
    bars.locator_params("x", nbins=5)
    figure.suptitle(f"{record['steps']} steps of {record['tokens_per_step']} tokens on {record['device']}")
    figure.savefig(file, dpi=90)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the runs, parity.json and parity.png")
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--base-steps", type=int, default=300, help="for a new model (default: 300)")
    parser.add_argument("--steps", type=int, default=250, help="for each variant (default: 250)")
    parser.add_argument("--orders", type=int, default=3, help="data orders to average over (default: 3)")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of the mean gap (default: 0.001)")
    parser.add_argument(
        "--variants",
        type=lambda text: text.split(","),
        help=f"any of {', '.join(VARIANTS)} (default: all); or {REFERENCE}, to run nothing else",
    )
    options = parser.parse_intermixed_args(arguments)
    require("=" not in options.folder.name, f"Name a folder before the override {options.folder}.")
    require(options.orders > 0, f"--orders {options.orders} must be 1 or more.")
    judged = options.variants or ["defaults"]
    for name in judged:
        require_choice("--variants", name, [REFERENCE, *VARIANTS])
    options.variants = [name for name in options.variants or VARIANTS if name != REFERENCE]
    set_library_defaults()
    quiet_libraries()
    record = measure(options)
    write_json(options.folder / "parity.json", json.loads(json.dumps(record), parse_constant=lambda _: None))
    plot(record, options.tolerance, options.folder / "parity.png")
    print(table(record, options.tolerance))
    failed = [
        name for name in judged if name in record["runs"] and not passes(record, name, options.tolerance)
    ]
    if failed:
        print(
            f"More than {options.tolerance:.2%} above high precision: {', '.join(failed)}.", file=sys.stderr
        )
    return int(bool(failed))


if __name__ == "__main__":
    with exit_on_user_error():
        sys.exit(main())
