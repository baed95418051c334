"""Building the logger so that all its files go under output_dir."""

__lazy_modules__ = ["wandb"]

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import wandb
from hydra.utils import instantiate
from lightning.pytorch.loggers import Logger, WandbLogger

from fp8lightning.app.errors import as_user_error
from fp8lightning.app.settings import Settings


def build_logger(settings: Settings, run_id: str) -> Logger | None:
    if not settings.logger:
        return None
    folder = Path(settings.output_dir).absolute()
    arguments = settings.logger | {"save_dir": str(folder)}
    if arguments["_target_"].endswith("WandbLogger"):
        arguments |= {"id": run_id, "name": arguments.get("name") or f"{folder.parent.name}/{folder.name}"}
        os.environ.update(WANDB_CACHE_DIR=str(folder), WANDB_DATA_DIR=str(folder / "wandb"))
        if arguments.get("offline"):
            arguments |= {"mode": "offline", "resume": None}
    with as_user_error("logger"):
        return instantiate(arguments, _convert_="all")


@contextmanager
def logging_to(logger: Logger | None, settings: Settings) -> Iterator[None]:
    """Open the logger's run with the settings, and close it however the job ends."""
    if logger is not None:
        with as_user_error("logger", "For W&B online, run `wandb login` first."):
            logger.log_hyperparams(asdict(settings))
    status = 1
    try:
        yield
        status = 0
    finally:
        if isinstance(logger, WandbLogger):
            wandb.finish(exit_code=status)
            wandb.teardown()  # waits for W&B's service to write the run
