"""The command line. It imports no heavy library, so that help and most mistakes come at once."""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from fp8lightning.app.configs import (
    CONF,
    expand_model_names,
    find_options,
    find_recipes,
    quote_path,
    register_recipes,
)
from fp8lightning.app.data.files import find_files
from fp8lightning.app.errors import UserError, as_user_error, exit_on_user_error
from fp8lightning.app.launch import launch
from fp8lightning.app.run_folder import RunFolder
from fp8lightning.app.settings import read_settings

# For each command, a module of this package with a `main(arguments)`.
COMMANDS = {"check": "check", "compare": "compare", "data": "preview", "export": "export", "plan": "plan"}

_USAGE = """\
Train a causal language model in FP8. `python -m fp8lightning` and `fp8lightning` are the same program.

  train.py precision=fp8 strategy=fsdp                        a small model, on any machine
  train.py recipe=llama_1b data.path=corpus/ output_dir=run   pretrain; the same command resumes
  train.py recipe=finetune model=NAME data.path=chats.jsonl   fine-tune a Hugging Face model or folder
  train.py -m precision=bf16,fp8 optimizer.lr=3e-4,1e-3       sweep
  train.py --recipes FOLDER recipe=mine                       use a recipe of your own
  train.py --cfg job recipe=lora                              list every setting, to change as key=value
  train.py plan recipe=llama_1b trainer.devices=8             see whether it fits, and how fast, with no GPU
  train.py data recipe=finetune data.path=chats.jsonl         see what would be learned, without training
  train.py check model=NAME data.path=corpus/                 rank the layers by their FP8 error
  train.py compare FOLDER...                                  compare finished runs
  train.py export RUN FOLDER                                  export a run's latest checkpoint
  train.py --hydra-help                                       Hydra's own flags
"""


def main() -> None:
    with exit_on_user_error():
        if sys.argv[1:] and sys.argv[1] in COMMANDS:
            import_module(f"fp8lightning.app.{COMMANDS[sys.argv[1]]}").main(sys.argv[2:])
            return
        sys.argv[1:] = _hydra_arguments(sys.argv[1:])
    hydra.main(config_path=str(CONF), config_name="train", version_base="1.3")(_job)()


def _hydra_arguments(arguments: list[str]) -> list[str]:
    """Act on what Hydra does not know, `--recipes` and pretrained models, and return the rest."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipes", action="append", type=Path, default=[])
    parser.add_argument("--config-dir", type=Path)
    parser.add_argument("-h", "--help", action="store_true")
    ours, rest = parser.parse_known_args(arguments)
    if ours.help:
        _print_help(ours.recipes, ours.config_dir)
        raise SystemExit
    register_recipes(ours.recipes)
    rest = [expand_model_names(quote_path(argument), ours.config_dir) for argument in rest]
    return [*rest, f"--config-dir={ours.config_dir}"] if ours.config_dir else rest


def _print_help(recipes: list[Path], config_dir: Path | None) -> None:
    # Hydra's own help takes over a second to list the groups, and cannot describe a recipe.
    print(_USAGE, "Groups (group=option):", sep="\n")
    for group, options in find_options(config_dir).items():
        print(f"  {group:<11}{', '.join(options)}")
    print("\nRecipes (recipe=name):")
    for name, file in find_recipes(recipes).items():
        first_line = file.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
        print(f"  {name:<23}{first_line[2:] if first_line.startswith('# ') else ''}")


def _job(config: DictConfig) -> None:
    hydra_config = HydraConfig.get()
    try:
        settings = read_settings(config)
        settings.output_dir = hydra_config.runtime.output_dir
        settings.groups = {
            key: option for key, option in hydra_config.runtime.choices.items() if "/" not in key
        }
        folder = RunFolder(settings.output_dir)
        for name, source in settings.data.each_source().items():
            key = f"data.sources.{name}" if name else "data"
            if not source.name and not folder.released_data():  # such a run may need only its token cache
                find_files(source.path, f"{key}.path")
            if source.validation_path:
                find_files(source.validation_path, f"{key}.validation_path")
        folder.refuse_changes(settings)
        launch(settings)
    except (UserError, OSError) as error:
        if hydra_config.mode == RunMode.MULTIRUN:  # Hydra reports only the first failure, after the last job
            print(f"Job {hydra_config.job.num}: {error}", file=sys.stderr)
        raise UserError(f"Error: {error}") from None


class OutputCheck(Callback):
    """Hydra makes output_dir before the job starts, and would end in a traceback if it could not."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        self._make(config.hydra.run.dir)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._make(config.hydra.sweep.dir)

    def _make(self, folder: str) -> None:
        with exit_on_user_error(), as_user_error("Cannot make output_dir; choose another"):
            Path(str(folder)).mkdir(parents=True, exist_ok=True)
