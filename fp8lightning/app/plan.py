"""Whether a run fits a GPU, what a step moves and sends, and an estimate of its time. It needs no GPU."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from fp8lightning.app.configs import compose, swept_by_recipe
from fp8lightning.app.errors import as_user_error, require
from fp8lightning.app.libraries import quiet_libraries, set_library_defaults
from fp8lightning.app.planning.report import as_text, plan_of

H100_GIB = 79.2  # what CUDA reports for the 80 GB card
LINK_GBPS = 400.0
_NO_DATA = (
    "data.path=unread",
    "data.name=null",
    "data.sources=null",
    "data.validation_split=null",
)  # a fine-tuning recipe must name some


def plan(
    overrides: Sequence[str],
    recipes: Sequence[Path] = (),
    memory_gib: float = H100_GIB,
    link_gbps: float = LINK_GBPS,
) -> dict[str, Any]:
    """What `train.py plan --json` prints."""
    with as_user_error("Cannot read the settings"):
        settings, swept = compose([*overrides, *_NO_DATA], recipes), swept_by_recipe(overrides, recipes)
    choices = " and one of ".join(f"{key}={values}" for key, values in swept.items())
    require(not swept, f"This recipe is a sweep, and a plan is for one job. Add one of {choices}.")
    set_library_defaults()
    quiet_libraries()
    from fp8lightning.app.planning.step import count_step

    with redirect_stdout(sys.stderr):  # the conversion's report is no part of the plan
        return plan_of(count_step(settings), memory_gib, link_gbps)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("train.py plan", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for train.py, such as recipe=llama_1b trainer.devices=8")
    add("--memory-gib", type=float, default=H100_GIB, help="of one GPU (default: %(default)s, an 80 GB H100)")
    add("--link-gbps", type=float, default=LINK_GBPS, help="Gbit/s out of each GPU (default: %(default)g)")
    add("--json", action="store_true", help="print JSON, with the bytes and launches of each kernel")
    add("--recipes", action="append", type=Path, default=[], help="a folder of your own recipes")
    options = parser.parse_intermixed_args(arguments)
    for flag, value in {"--memory-gib": options.memory_gib, "--link-gbps": options.link_gbps}.items():
        require(0 < value < math.inf, f"{flag} {value:g} must be a number above 0.")
    result = plan(options.overrides, options.recipes, options.memory_gib, options.link_gbps)
    print(json.dumps(result, indent=2) if options.json else as_text(result))
