"""The composed config as typed settings, checked before anything slow is imported.

The defaults, and a line on what each key means, are in conf/.
"""

import codecs
import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from fp8lightning.app.errors import UserError, as_user_error, require, require_choice, suggestion


def _require_count(key: str, value: Any, least: int) -> None:
    is_count = isinstance(value, int) and value >= least
    require(is_count, f"{key}={value} must be a whole number, {least} or more.")


def _anchored(name: str | None) -> str | None:
    """A local path in full, so that the run can be exported from anywhere, or else the name as it is."""
    return (
        str(Path(name).absolute())
        if name and name not in ("bytes", "plain") and Path(name).exists()
        else name
    )


@dataclass
class ModelSettings:
    name: str | None
    lr: float
    recompute: bool
    meta_init: bool
    config: dict[str, Any]

    def __post_init__(self) -> None:
        self.name = _anchored(self.name)
        require(
            not (self.name and self.meta_init),
            "model.meta_init=true would discard the pretrained weights. Set it to false.",
        )


@dataclass(kw_only=True)
class SourceSettings:
    """Where one source of data is, and how it is read."""

    format: str
    path: Any
    name: str | None
    subset: str | None
    split: str
    column: str | None
    prompt_column: str | None = None
    encoding: str
    keep_blank_lines: bool
    skip_bad_records: bool = False
    validation_path: Any = None
    validation_split: str | None = None
    weight: float | None = None

    @property
    def label(self) -> str:
        paths = ", ".join(map(str, self.path)) if isinstance(self.path, list) else self.path
        return str(self.name or paths or "Python's standard library")

    @property
    def wants_examples(self) -> bool:
        return self.format in ("chat", "prompt_response")

    def own_validation(self) -> "SourceSettings | None":
        if self.validation_split:
            return replace(self, split=self.validation_split)
        return replace(self, path=self.validation_path, name=None) if self.validation_path else None

    def check(self, key: str) -> None:
        require_choice(f"{key}.format", self.format, ["auto", "text", "chat", "prompt_response", "tokens"])
        require(self.path is None or not self.name, f"Give {key}.path or {key}.name, not both.")
        require(self.path not in ("", []), f"{key}.path is empty. Name a file, folder or glob.")
        require(
            self.path is not None or self.name or (key == "data" and self.format in ("auto", "text")),
            f"There is nothing to train on: give {key}.path=FILE or {key}.name=DATASET.",
        )
        require(
            not self.validation_split or (self.name and not self.validation_path),
            f"{key}.validation_split goes with {key}.name, in place of {key}.validation_path.",
        )
        require(self.weight is None or 0 < self.weight < math.inf, f"{key}.weight must be a number above 0.")
        with as_user_error(f"{key}.encoding"):
            codecs.lookup(self.encoding)


@dataclass(kw_only=True)
class DataSettings(SourceSettings):
    sources: dict[str, Any] | None = None
    tokenizer: str | None
    chat_template: str | None = None
    cache_dir: str | None
    seq_len: int
    batch_size: int
    micro_batch_size: int
    pack: bool = True
    separate_documents: bool = False

    def __post_init__(self) -> None:
        self.tokenizer, self.chat_template = _anchored(self.tokenizer), _anchored(self.chat_template)
        _require_count("data.seq_len", self.seq_len, 2)
        _require_count("data.batch_size", self.batch_size, 1)
        _require_count("data.micro_batch_size", self.micro_batch_size, 1)
        for key in ("path", "name", "validation_path", "validation_split") if self.sources else ():
            require(getattr(self, key) is None, f"With data.sources, each source has its own {key}. Move it.")
        sources = self.each_source()
        for name, source in sources.items():
            source.check(f"data.sources.{name}" if name else "data")
        require(
            len({source.weight is None for source in sources.values()}) == 1,
            "Give a weight to every entry of data.sources, or to none.",
        )

    def each_source(self) -> dict[str, SourceSettings]:
        """By name. What an entry of data.sources leaves open is as in `data`. A sole source has no name."""
        shared = {key.name: getattr(self, key.name) for key in fields(SourceSettings)}
        if not self.sources:
            return {"": SourceSettings(**shared)}
        sources = {}
        for name, own in sorted(self.sources.items()):
            prefix = f"data.sources.{name}"
            require(isinstance(own, dict), f"{prefix} needs settings, such as +{prefix}.path=FILE.")
            sources[name] = _typed(SourceSettings, shared | own, f"{prefix}.")
        return sources


@dataclass
class ScheduleSettings:
    warmup_steps: int
    decay: str
    final_lr_ratio: float

    def __post_init__(self) -> None:
        _require_count("schedule.warmup_steps", self.warmup_steps, 0)
        require_choice("schedule.decay", self.decay, ["cosine", "linear", "constant"])
        require(0 <= self.final_lr_ratio <= 1, "schedule.final_lr_ratio must be from 0 to 1.")


@dataclass
class ValidationSettings:
    every_n_steps: int
    tokens: int

    def __post_init__(self) -> None:
        _require_count("validation.every_n_steps", self.every_n_steps, 1)
        _require_count("validation.tokens", self.tokens, 0)


@dataclass
class CheckpointSettings:
    every_n_steps: int | None
    keep: int

    def __post_init__(self) -> None:
        _require_count("checkpoint.every_n_steps", self.every_n_steps or 0, 0)
        _require_count("checkpoint.keep", self.keep, 1)


@dataclass
class LoraSettings:
    rank: int
    alpha: int
    dropout: float
    targets: Any

    def __post_init__(self) -> None:
        _require_count("lora.rank", self.rank, 0)


@dataclass
class Settings:
    seed: int
    output_dir: str
    export: bool
    model: ModelSettings
    data: DataSettings
    schedule: ScheduleSettings
    validation: ValidationSettings
    checkpoint: CheckpointSettings
    lora: LoraSettings
    # Arguments of other classes, which check them.
    trainer: dict[str, Any]
    precision: dict[str, Any]
    strategy: dict[str, Any]
    optimizer: dict[str, Any]
    logger: dict[str, Any]
    # The option that was chosen in each group, by which `compare` names runs.
    groups: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"seed={self.seed} must be from 0 to {2**32 - 1}.")
        for key, value in (
            ("optimizer.lr", self.optimizer.get("lr")),
            ("trainer.gradient_clip_val", self.trainer["gradient_clip_val"] or 0),
        ):
            require(isinstance(value, int | float), f"{key}={value!r} must be a number.")
        if self.trainer["max_steps"] == -1:
            self.trainer["max_steps"] = None
        for key in ("max_steps", "max_epochs", "accumulate_grad_batches"):
            if self.trainer[key] is not None:
                _require_count(f"trainer.{key}", self.trainer[key], 1)
        for key in ("num_nodes", "log_every_n_steps"):
            _require_count(f"trainer.{key}", self.trainer[key], 1)
        require(
            self.trainer["max_steps"] or self.trainer["max_epochs"],
            "The learning rate's decay needs an end: give trainer.max_steps or trainer.max_epochs.",
        )
        for key, instead in _DECIDED_ELSEWHERE.items():
            require(key not in self.trainer, f"trainer.{key} cannot be set here. Use {instead}.")
        require(
            self.trainer["enable_checkpointing"] or not self.export,
            "The model is exported from its last checkpoint, so trainer.enable_checkpointing=false "
            "needs export=false.",
        )


_DECIDED_ELSEWHERE = {
    "precision": "precision=...",
    "plugins": "precision=...",
    "strategy": "strategy=...",
    "logger": "logger=...",
    "default_root_dir": "output_dir=...",
    "limit_train_batches": "trainer.max_steps",
    "overfit_batches": "a small data.path",
    "fast_dev_run": "trainer.max_steps=1",
    "check_val_every_n_epoch": "validation.every_n_steps",
    "use_distributed_sampler": "data.batch_size, which is shared out among the ranks",
}


def read_settings(config: DictConfig | dict[str, Any]) -> Settings:
    """Check a composed config's keys, types and ranges."""
    return _typed(Settings, config)


def _typed[T](kind: type[T], config: DictConfig | dict[str, Any], prefix: str = "") -> T:
    try:
        values = OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True)
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), values)))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no value. Give {error.full_key}=...") from error
    except ConfigKeyError as error:
        known = list(getattr(error.object_type, "__dataclass_fields__", []))
        raise UserError(
            f"{prefix}{error.full_key} is not a setting.{suggestion(error.key, known)}"
        ) from error
    except OmegaConfBaseException as error:
        raise UserError(f"{prefix}{error.full_key}: {str(error).splitlines()[0]}") from error
