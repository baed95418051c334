"""User errors, which end in a short message, as opposed to bugs, which end in a traceback."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from hydra.errors import CompactHydraException

# A process that exits with this status has already said what was wrong.
USER_ERROR_STATUS = 2
OUT_OF_MEMORY_ADVICE = (
    "Lower data.micro_batch_size, which leaves the step's batch as it is. Or use precision=fp8_lean, "
    "model.recompute=true, or strategy=fsdp with more devices or strategy.offload=true."
)


class UserError(CompactHydraException):
    """Something that the user can put right. The message names the cause and the fix."""


@contextmanager
def as_user_error(subject: str, advice: str = "") -> Iterator[None]:
    """Turn a library's refusal of what `subject` names into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{subject}: {error} {advice}".strip()) from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Print a user error without its traceback, unless HYDRA_FULL_ERROR=1 asks for it, and exit."""
    try:
        yield
    except (UserError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        # Most user errors are every rank's. If rank 0 reports one first, the launcher ends the others.
        time.sleep(3 if os.environ.get("LOCAL_RANK", "0") != "0" else 0)
        print(f"Error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(USER_ERROR_STATUS) from None


def require(condition: Any, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: Any, choices: list[str]) -> None:
    require(value in choices, f"{key}={value} is unknown. Choose from: {', '.join(choices)}.")


def suggestion(word: str, choices: list[str]) -> str:
    """A sentence that names the choice nearest to a misspelt word, or nothing."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, choices, n=1))
