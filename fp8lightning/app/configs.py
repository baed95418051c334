"""Where Hydra finds configs: conf/, folders of recipes, and pretrained models by name."""

import hashlib
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from fp8lightning.app.errors import as_user_error, require
from fp8lightning.app.settings import Settings, read_settings

# A wheel holds conf/ and recipes/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF = _ROOT / "conf"
RECIPES = _ROOT / "recipes"
_PATH_KEYS = re.compile(
    r"output_dir|model(\.name)?|data\.(tokenizer|chat_template|cache_dir)|\+*data\.(sources\.[^.]+\.)?(validation_)?path"
)


def find_recipes(folders: Sequence[Path] = ()) -> dict[str, Path]:
    """The YAML files of recipes/ and then of `folders`, by name. A later one hides an earlier."""
    recipes: dict[str, Path] = {}
    for folder in (RECIPES, *folders):
        require(folder.is_dir(), f"--recipes {folder} is not a folder.")
        files = [file for file in sorted(folder.iterdir()) if file.suffix.lower() in (".yaml", ".yml")]
        recipes |= {file.stem: file for file in files if not file.name.startswith(".")}
    return recipes


def register_recipes(folders: Sequence[Path] = ()) -> None:
    for name, file in find_recipes(folders).items():
        with as_user_error(f"Cannot read the recipe {file}"):
            ConfigStore.instance().store(name, OmegaConf.load(file), group="recipe", package="_global_")


def find_options(config_dir: Path | None = None) -> dict[str, list[str]]:
    """The options of each group in conf/, and in the folder of Hydra's --config-dir."""
    options: dict[str, list[str]] = {}
    for folder in filter(None, (CONF, config_dir)):
        for file in sorted(folder.glob("*/*.yaml")):
            options.setdefault(file.parent.name, []).append(file.stem)
    return options


def quote_path(argument: str) -> str:
    """Quote a path that Hydra's grammar would refuse, such as one with an accent or a parenthesis."""
    key, _, path = argument.partition("=")
    if not _PATH_KEYS.fullmatch(key):
        return argument
    try:
        OverridesParser.create().parse_overrides([argument])
    except OverrideParseException:
        return f"{key}={QuotedString(path, Quote.single).with_quotes()}"
    return argument


def expand_model_names(argument: str, config_dir: Path | None = None) -> str:
    """Make each Hugging Face name or folder in `model=...` an option of the model group."""
    if not argument.startswith("model="):
        return argument
    override = OverridesParser.create().parse_override(argument)
    if override.is_sweep_override() and not override.is_choice_sweep():
        return argument
    values = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
    options = find_options(config_dir)["model"]
    return "model=" + ",".join(_model_option(str(getattr(value, "text", value)), options) for value in values)


def _model_option(name: str, options: list[str]) -> str:
    is_misspelt_option = (
        "/" not in name and not Path(name).is_dir() and get_close_matches(name, options, 1, 0.7)
    )
    if name in options or is_misspelt_option:
        return name  # for a misspelt one, Hydra lists the options
    option = re.sub(r"\W", "_", f"{Path(name).name}_{hashlib.sha256(name.encode()).hexdigest()[:6]}")
    ConfigStore.instance().store(option, {"defaults": ["pretrained", "_self_"], "name": name}, group="model")
    return option


def compose(overrides: Sequence[str], recipes: Sequence[Path] = ()) -> Settings:
    """The settings that train.py would run with, given these words on its command line."""
    return read_settings(_composed(overrides, recipes))


def swept_by_recipe(overrides: Sequence[str], recipes: Sequence[Path] = ()) -> dict[str, str]:
    """The values of each key that the recipe sweeps over and the overrides leave open."""
    swept = _composed(overrides, recipes, with_hydra=True).hydra.sweeper.params or {}
    given = {word.partition("=")[0].lstrip("+") for word in overrides}
    return {key: str(values) for key, values in swept.items() if key.lstrip("+") not in given}


def _composed(overrides: Sequence[str], recipes: Sequence[Path], with_hydra: bool = False) -> DictConfig:
    register_recipes(recipes)
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        words = [expand_model_names(quote_path(word)) for word in overrides]
        return hydra.compose("train", words, return_hydra_config=with_hydra)
