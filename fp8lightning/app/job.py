"""One rank's part in one job, from the settings to summary.json."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import itemgetter

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from fp8lightning.app.checkpoints import Checkpoints
from fp8lightning.app.data.prepare import prepare_data
from fp8lightning.app.data.report import describe
from fp8lightning.app.errors import OUT_OF_MEMORY_ADVICE, UserError, as_user_error
from fp8lightning.app.export import export
from fp8lightning.app.libraries import quiet_libraries
from fp8lightning.app.loggers import build_logger, logging_to
from fp8lightning.app.model import folder_digest, load_config
from fp8lightning.app.module import LanguageModel, build_optimizer
from fp8lightning.app.packing import choose_packing
from fp8lightning.app.results import Results
from fp8lightning.app.run_folder import FORMAT, RunFolder, write_json
from fp8lightning.app.schedule import total_steps
from fp8lightning.app.settings import Settings
from fp8lightning.app.tokenizer import load_tokenizer
from fp8lightning.app.trainer import build_trainer, weight_dtype
from fp8lightning.plugins.monitor import FP8Monitor


def train(settings: Settings, callbacks: Sequence[Callback] = ()) -> None:
    """Start the run in `settings.output_dir`, or continue it."""
    quiet_libraries()
    folder = RunFolder(settings.output_dir)
    # Whatever can be refused comes before tokenizing, and that before the weights.
    trainer = build_trainer(settings)
    with as_user_error("optimizer"):
        build_optimizer(settings, [torch.nn.Parameter(torch.zeros(1, 1))])
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)

    with ExitStack() as stack:
        if trainer.is_global_zero:
            stack.enter_context(folder.claimed())
        stack.enter_context(_explained(trainer))
        data = prepare_data(settings, tokenizer, config, folder.released_data())
        digests = data.digests | {"the files of model.name": folder_digest(settings.model.name)}
        folder.refuse_changes(settings, digests)
        steps = trainer.fit_loop.epoch_loop.max_steps = total_steps(settings, len(data.training))
        if not data.validated:
            trainer.limit_val_batches = 0
        if folder.read(folder.summary_file).get("steps", 0) >= steps:
            _say(
                trainer,
                f"{folder.path} has finished. To train on, raise trainer.max_steps or trainer.max_epochs.",
            )
            return
        choice = choose_packing(settings.data, config, data, tokenizer.eos_token_id)
        if trainer.is_global_zero:
            trainer.logger = build_logger(settings, folder.begin(settings, digests, data.generation))
            stack.enter_context(logging_to(trainer.logger, settings))

        module = LanguageModel(settings, config, data, weight_dtype(settings), choice.packing)
        flops = module.flops_per_token if choice.packing else None
        monitor = FP8Monitor(count_tokens=itemgetter("tokens"), flops_per_token=flops)
        results = Results(
            monitor,
            data.validation_weights,
            settings.trainer["log_every_n_steps"],
            settings.trainer["enable_progress_bar"],
        )
        trainer.callbacks[:0] = [monitor, results, Checkpoints(folder, settings), *callbacks]  # type: ignore[attr-defined]
        latest = max(folder.saved_checkpoints(), default=None)
        _say(
            trainer,
            describe(data, settings, steps) if trainer.is_global_zero else None,
            choice.notice,
            f"{'Resuming ' + str(latest) if latest else 'Writing to ' + str(folder.path)}",
        )
        trainer.fit(module, ckpt_path=latest, weights_only=True)

        if trainer.is_global_zero:
            if settings.export and trainer.global_step:
                export(settings, folder, folder.model, folder.adapter)
            write_json(folder.losses_file, results.curves)
            # Last of all: a summary says that everything else is there.
            write_json(folder.summary_file, {"format": FORMAT} | results.summary(trainer))
            _say(trainer, f"Finished: {folder.summary_file}", folder.summary_file.read_text(encoding="utf-8"))


@contextmanager
def _explained(trainer: Trainer) -> Iterator[None]:
    """Running out of memory, and what the plugins refuse while they are set up, are user errors."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(f"Out of memory. {OUT_OF_MEMORY_ADVICE}") from error
        raise
    except FloatingPointError as error:  # a long run of skipped steps
        raise UserError(str(error)) from error
    except (ValueError, ImportError, MisconfigurationException) as error:
        if not trainer.fit_loop.epoch_progress.total.ready:
            raise UserError(str(error)) from error
        raise


def _say(trainer: Trainer, *lines: str | None) -> None:
    if trainer.is_global_zero:
        print(*filter(None, lines), sep="\n", flush=True)
