"""Deciding whether a run packs its examples, by trying it on a stand-in for the model."""

import math
import warnings
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from fp8lightning.app.data.batches import Packing, packed_inputs
from fp8lightning.app.data.prepare import Data
from fp8lightning.app.errors import require
from fp8lightning.app.packed_attention import CannotPack, use_packed_attention
from fp8lightning.app.settings import DataSettings

_LENGTHS = (5, 9)
_VOCABULARY, _MLP_WIDTH, _WINDOW = 64, 16, 4
_TOLERANCE = 2e-4  # of the logits' norm. Another order of summation stays well below it


@dataclass(frozen=True)
class Choice:
    packing: Packing | None
    notice: str | None


def choose_packing(settings: DataSettings, config: PreTrainedConfig, data: Data, eos: int) -> Choice:
    kinds = {part.corpus.targets is not None for part in data.parts}
    has_examples, separates = True in kinds, False in kinds and settings.separate_documents
    if not separates and not (has_examples and settings.pack):
        return Choice(None, "Examples are padded: data.pack=false." if has_examples else None)
    obstacle = packing_obstacle(config, settings.seq_len)
    require(
        not (obstacle and separates),
        f"This {config.model_type} model cannot keep documents apart: {obstacle}. "
        "Set data.separate_documents=false.",
    )
    if obstacle:
        return Choice(
            None, f"Examples are padded. This {config.model_type} model cannot pack them: {obstacle}."
        )
    what = " and ".join(["examples"] * has_examples + ["documents"] * separates).capitalize()
    notice = f"{what} are packed with no padding, and attention keeps them apart."
    return Choice(Packing(eos if separates else None), notice)


def packing_obstacle(config: PreTrainedConfig, seq_len: int) -> str | None:
    """Why packed examples would not give the logits that they give alone, if they would not.

    It runs in fp32 on the CPU, so that every rank finds the same.
    """
    try:
        with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            model = _stand_in(config, seq_len)
            first, other, second = (torch.randint(_VOCABULARY, (n,)) for n in (_LENGTHS[0], *_LENGTHS))
            alone = model(input_ids=second[None], use_cache=False).logits[0]
            use_packed_attention(model)
            after_first, after_other = (_logits_of_last(model, [start, second]) for start in (first, other))
    except CannotPack as error:
        return str(error)
    except Exception as error:  # any model may fail in any way on arguments that it does not know
        return f"trying it failed with {error!r:.150}"
    if not _are_close(after_first, after_other):
        return "changing one example changes the next one's logits"
    return (
        None
        if _are_close(after_first, alone)
        else "a packed example's logits are not those that it has alone"
    )


def _logits_of_last(model: nn.Module, examples: list[Tensor]) -> Tensor:
    tokens = torch.cat(examples)[None]
    inputs = packed_inputs(np.array([len(example) for example in examples]), tuple(tokens.shape))
    return model(input_ids=tokens, use_cache=False, **inputs).logits[0, -len(examples[-1]) :]


def _are_close(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() < _TOLERANCE * other.norm())


def _stand_in(config: PreTrainedConfig, seq_len: int) -> Any:
    """The same layers with a small vocabulary and MLPs, and one random tensor for all weights of a shape.

    The real weights may be sharded or not yet made, and FP8's scales tie a batch's examples together.
    """
    config = deepcopy(config)
    text = config.get_text_config()
    for name, value in text.to_dict().items():
        if type(value) is not int:
            continue
        if name.startswith("vocab_size") or name.endswith("intermediate_size"):
            setattr(text, name, _VOCABULARY if name.startswith("vocab") else min(value, _MLP_WIDTH))
        elif name == "pad_token_id":
            text.pad_token_id = 0
        elif name in ("sliding_window", "attention_chunk_size") and _WINDOW < value < seq_len:
            setattr(text, name, _WINDOW)  # so that these short examples outrun it, as the real ones may
        elif name == "floor_scale":  # Llama 4 scales attention by the place in the row, from this one on
            text.floor_scale = _WINDOW
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    by_shape: dict[torch.Size, Tensor] = {}

    def filled(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        if (shape := tensor.shape) not in by_shape:
            values = torch.rand(shape) - 0.5
            by_shape[shape] = (
                values * math.sqrt(12 / max(shape[-2:])) if len(shape) > 1 else 0.75 + values / 2
            )
        return by_shape[shape]

    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(filled(weight), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, filled(buffer))
    return model.eval()
