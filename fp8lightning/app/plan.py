"""Whether a run fits a GPU, what a step moves and sends, and an estimate of its time. It needs no GPU."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from fp8lightning.app.configs import compose
from fp8lightning.app.errors import blame, require
from fp8lightning.app.libraries import quiet_libraries, set_library_defaults
from fp8lightning.app.settings import Settings

H100_GIB = 79.2  # what CUDA reports for the 80 GB card
LINK_GBPS = 400.0


def plan(settings: Settings, memory_gib: float = H100_GIB, link_gbps: float = LINK_GBPS) -> dict[str, Any]:
    from fp8lightning.app.planning.report import plan_of
    from fp8lightning.app.planning.step import count_step

    quiet_libraries()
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
    with blame("Cannot read the settings"):
        settings = compose(options.overrides, options.recipes)
    set_library_defaults()
    quiet_libraries()  # torchao speaks as it is imported
    from fp8lightning.app.planning.report import as_text

    result = plan(settings, options.memory_gib, options.link_gbps)
    print(json.dumps(result, indent=2) if options.json else as_text(result))
