"""What each layer's casts to FP8 lose, as numbers, a W&B table and a picture."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lightning.ops.quantizer import Quantizer

ROLES = ("input", "weight", "gradient")
MEASURES = {"snr_db": "signal to noise (dB)", "underflow": "share lost to underflow", "amax": "amax"}
MAX_SNR_DB = 100.0  # stands for a cast that lost nothing

Sums = dict[tuple[str, str], list[float]]


class CastHealth(NamedTuple):
    layer: str
    role: str
    amax: float
    underflow: float  # the share of the non-zero values that became zero
    snr_db: float


class CastRecorder:
    """An observer for `observing`. It keeps sums on the device, so it never waits for it."""

    def __init__(self) -> None:
        self._pieces: dict[tuple[str, str], list[Tensor]] = {}

    @torch.no_grad()
    def __call__(self, quantizer: Quantizer, values: Tensor, after: Tensor) -> None:
        amax = torch.linalg.vector_norm(values, math.inf)
        unit = amax.clamp(min=1e-37)  # keeps the squares in range
        signal, noise = ((x / unit).square_().sum().double() * unit * unit for x in (values, after - values))
        live = values.count_nonzero()
        piece = torch.stack([amax, live, live - after.count_nonzero(), signal, noise])
        self._pieces.setdefault((quantizer.name, quantizer.role), []).append(piece)

    def sums(self) -> Sums:
        return {key: _combine(torch.stack(pieces)) for key, pieces in self._pieces.items()}


def summarize(ranks: Iterable[Sums]) -> list[CastHealth]:
    """One row for each layer and role, as if one process had made all the ranks' casts."""
    merged: dict[tuple[str, str], list[list[float]]] = {}
    for sums in ranks:
        for key, values in sums.items():
            merged.setdefault(key, []).append(values)
    rows = []
    for (layer, role), parts in merged.items():
        amax, live, lost, signal, noise = _combine(torch.tensor(parts, dtype=torch.float64))
        snr_db = MAX_SNR_DB if noise == 0 else min(10 * math.log10(signal / noise or math.nan), MAX_SNR_DB)
        rows.append(CastHealth(layer, role, amax, lost / max(live, 1), snr_db))
    return rows


def _combine(pieces: Tensor) -> list[float]:
    return [pieces[:, 0].max().item(), *pieces[:, 1:].sum(0).tolist()]


def worst(rows: list[CastHealth]) -> dict[str, float]:
    """NaN if any layer's is."""
    amax, underflow, snr_db = torch.tensor([row[2:] for row in rows], dtype=torch.float64).unbind(1)
    return {
        "fp8/max_amax": amax.max().item(),
        "fp8/max_underflow": underflow.max().item(),
        "fp8/min_snr_db": snr_db.min().item(),
    }


def as_scalars(rows: list[CastHealth]) -> dict[str, float]:
    return {f"fp8_{name}/{row.layer}/{row.role}": getattr(row, name) for row in rows for name in MEASURES}


def as_wandb(rows: list[CastHealth]) -> dict[str, Any]:
    import wandb

    bars = wandb.Table(["cast", "snr_db"], [[f"{row.layer} {row.role}", row.snr_db] for row in rows])
    return {
        "fp8/layers": wandb.Table(list(CastHealth._fields), [list(row) for row in rows]),
        "fp8/snr_by_layer": wandb.plot.bar(bars, "cast", "snr_db", title="Signal to noise of each cast (dB)"),
    }


def draw(rows: list[CastHealth], step: int, file: Path) -> None:
    from matplotlib.figure import Figure

    places = {layer: place for place, layer in enumerate(dict.fromkeys(row.layer for row in rows))}
    figure = Figure(figsize=(12, min(1.8 + 0.17 * len(places), 200)), layout="constrained")
    figure.suptitle(f"Casts to FP8 at step {step}")
    panels = figure.subplots(1, len(MEASURES), sharey=True)
    for panel, (name, label) in zip(panels, MEASURES.items(), strict=True):
        for role, marker in zip(ROLES, "osx", strict=True):
            mine = [row for row in rows if row.role == role]
            panel.plot(
                [getattr(row, name) for row in mine], [places[row.layer] for row in mine], marker, label=role
            )
        panel.set_xlabel(label)
        panel.locator_params("x", nbins=4)
        panel.grid(alpha=0.3)
    if any(0 < row.amax < math.inf for row in rows):
        panels[-1].set_xscale("log")
    panels[0].set_yticks(range(len(places)), list(places), fontsize=8, parse_math=False)
    panels[0].set_ylim(len(places) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(ROLES))
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)
