"""Turning a checkpoint into one that needs nothing of fp8lightning."""

from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.optim import Optimizer

from fp8lightning.distributed.checkpoint import Checkpoint, PathLike, load_whole, save_file
from fp8lightning.ops.adam_format import WEIGHT_LAYOUTS
from fp8lightning.optim.decoding import decode_state, is_fp8_state, joined_weight

NAMES_KEY = "fp8lightning_parameter_names"
_LIGHTNING_REST = "meta.pt"  # in a folder of ModelParallelStrategy, all but weights and optimizer state


def leave_fp8(checkpoint: PathLike, output: PathLike, *, weights_only: bool = True) -> None:
    """Write a checkpoint, file or folder, as one file from which plain Lightning or torch resumes.

    FP8 Adam state becomes torch's. In a Trainer's checkpoint, 16-bit weights become fp32 with their low bits.
    """
    if Path(output).exists():
        raise FileExistsError(f"{output} exists. Choose another name, or remove it first.")
    is_lightnings = Path(checkpoint, _LIGHTNING_REST).is_file()
    loaded = (_load_lightning_folder if is_lightnings else load_whole)(checkpoint, weights_only)
    _join_weights(loaded)
    save_file(_decoded(loaded), output)


def parameter_names(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[list[list[str]]]:
    """For each optimizer and each of its parameters, the keys in `state_dict`. Its state has only numbers."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    return [
        [names.get(param, []) for group in optimizer.param_groups for param in group["params"]]
        for optimizer in optimizers
    ]


def _load_lightning_folder(folder: PathLike, weights_only: bool) -> Checkpoint:
    loaded = torch.load(Path(folder, _LIGHTNING_REST), map_location="cpu", weights_only=weights_only)
    with NamedTemporaryFile() as file:
        dcp_to_torch_save(folder, file.name)
        loaded |= torch.load(file.name, weights_only=weights_only)
    if "pytorch-lightning_version" in loaded:  # a Trainer's, which has a list of optimizers in a file
        keys = takewhile(loaded.__contains__, (f"optimizer_{index}" for index in count()))
        loaded["optimizer_states"] = [loaded.pop(key) for key in keys]
    return loaded


def _join_weights(checkpoint: Checkpoint) -> None:
    weights, optimizers = checkpoint.get("state_dict", {}), checkpoint.get("optimizer_states", ())
    for saved, names in zip(optimizers, checkpoint.pop(NAMES_KEY, ()), strict=False):
        keys = (key for group in saved["param_groups"] for key in group["params"])
        for key, aliases in zip(keys, names, strict=True):
            low_bits = saved["state"].get(key, {}).get("low_bits")
            present = [name for name in aliases if name in weights]
            if low_bits is not None and present and (weight := weights[present[0]]).dtype in WEIGHT_LAYOUTS:
                weights.update(dict.fromkeys(present, joined_weight(weight, low_bits, weight.dtype)))


def _decoded(tree: Any) -> Any:
    """Optimizers' state is found by its form, as Fabric and bare loops save it under any name."""
    if isinstance(tree, Mapping) and tree.keys() >= {"state", "param_groups"}:
        return decode_state(tree) if is_fp8_state(tree) else tree
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            tree[key] = _decoded(tree[key])
    return tree
