"""Time one stack on one workload, in this process. The last line printed is one JSON record.

    python scripts/benchmark.py                                    train.py with precision=fp8 strategy=fsdp
    python scripts/benchmark.py precision=fp8_fast --model llama-3b    with train.py's overrides
    python scripts/benchmark.py --stack torchao-tensorwise         a peer, on the same batches

benchmark_suite.py runs every comparison.
"""

import json
import tempfile
from contextlib import chdir

from bench.options import parse

from fp8lightning.app.errors import exit_on_user_error
from fp8lightning.app.libraries import set_library_defaults


def main(arguments: list[str] | None = None) -> None:
    set_library_defaults()
    with exit_on_user_error():
        options = parse(__doc__, arguments)
        from bench.stacks import measure

        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            print(json.dumps(measure(options)), flush=True)


if __name__ == "__main__":
    main()
