"""Building the Hugging Face causal model that the settings describe."""

import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from fp8lightning.app.errors import as_user_error, require, suggestion
from fp8lightning.app.settings import LoraSettings, Settings

_VOCABULARY_MULTIPLE = 64


def load_config(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    """The model's config, checked against the data. No weights are read."""
    changes = {key: value for key, value in settings.model.config.items() if value is not None}
    if name := settings.model.name:
        with as_user_error(
            f"Cannot load model={name}", "Give a Hugging Face name, a folder, or an option from --help."
        ):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        _refuse_unknown(changes, config)
        config.update(changes)
    else:
        with as_user_error("model.config"):
            kind = changes.pop("model_type")
            _refuse_unknown(changes, AutoConfig.for_model(kind))
            from_tokenizer = {
                "vocab_size": math.ceil(len(tokenizer) / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE,
                "bos_token_id": tokenizer.bos_token_id,
                "eos_token_id": tokenizer.eos_token_id,
            }
            config = AutoConfig.for_model(kind, **from_tokenizer | changes)
    require(
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and _is_causal(config),
        f"A {config.model_type} model is not a causal language model. Choose another model.",
    )
    heads, shared = (
        getattr(config, "num_attention_heads", 1),
        getattr(config, "num_key_value_heads", None) or 1,
    )
    require(
        name or heads % shared == 0,
        f"model.config.num_key_value_heads={shared} must divide the {heads} attention heads.",
    )
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    require(
        settings.data.seq_len <= longest,
        f"data.seq_len={settings.data.seq_len} is longer than the model allows. "
        f"Use data.seq_len={longest} or less.",
    )
    vocabulary = config.get_text_config().vocab_size
    require(
        name or len(tokenizer) <= vocabulary,
        f"The tokenizer has {len(tokenizer)} tokens and the model {vocabulary}. "
        "Set model.config.vocab_size=null.",
    )
    return config


def _is_causal(config: PreTrainedConfig) -> bool:
    """Whether the model cannot see the token that it is to predict. BERT loads as a causal model, and can."""
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return not (is_masked or config.is_encoder_decoder)


def _refuse_unknown(changes: dict[str, Any], config: PreTrainedConfig) -> None:
    # transformers would keep a misspelt key and ignore it.
    for key in changes:
        hint = suggestion(key, list(config.to_dict()))
        require(
            hasattr(config, key), f"model.config.{key} is not a setting of a {config.model_type} model.{hint}"
        )


def folder_digest(name: str | None) -> str:
    """Changes when a local model's config or weights do. It reads the middle megabyte of each file."""
    digest = hashlib.sha256()
    for pattern in ("config.json", "*.safetensors", "pytorch_model*.bin") if name else ():
        for path in sorted(Path(str(name)).glob(pattern)):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size // 2 - 2**19))
                digest.update(file.read(2**20))
    return digest.hexdigest()


def build_model(
    settings: Settings,
    config: PreTrainedConfig,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Any:
    """The model, ready to train. New weights are made on `device`; pretrained ones stay on the CPU."""
    torch.manual_seed(settings.seed)
    if name := settings.model.name:
        with torch.device("cpu"), as_user_error(f"Cannot load the weights of model={name}"):
            model = AutoModelForCausalLM.from_pretrained(
                name, config=config, dtype=dtype, trust_remote_code=False
            )
    else:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if settings.model.recompute:
        with as_user_error("model.recompute"):
            model.activation_checkpointing_enable({"use_reentrant": False})
    if settings.lora.rank:
        model = _with_lora(model, settings.lora)
    return model.train()


def _with_lora(model: Any, lora: LoraSettings) -> Any:
    with as_user_error("LoRA needs PEFT", "Install it: pip install peft"):
        from peft import LoraConfig, get_peft_model
    with as_user_error("lora"):
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=lora.targets,
        )
        # One dtype for all weights, as sharding needs. The optimizer keeps the bits that bf16 lacks.
        return get_peft_model(model, config, autocast_adapter_dtype=False)
