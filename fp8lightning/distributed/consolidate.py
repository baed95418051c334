"""Turn a sharded checkpoint folder into a single Lightning checkpoint file."""

# Help and wrong arguments need no torch.
__lazy_modules__ = ["fp8lightning.distributed.checkpoint"]

import argparse
import pickle
from collections.abc import Sequence
from pathlib import Path

from fp8lightning.distributed.checkpoint import load_whole, save_file


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fp8lightning.distributed.consolidate", description=__doc__
    )
    parser.add_argument("folder", type=Path, help="a checkpoint that FP8FSDPStrategy saved on several ranks")
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument("--model-only", action="store_true", help="leave out the optimizers' state")
    parser.add_argument("--trust", action="store_true", help="allow pickled objects (weights_only=False)")
    args = parser.parse_args(arguments)
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another name, or remove it first.")

    try:
        save_file(
            load_whole(args.folder, weights_only=not args.trust, model_only=args.model_only), args.output
        )
    except pickle.UnpicklingError as error:
        parser.error(f"{args.folder} holds more than tensors. If you trust its source, add --trust.\n{error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Wrote {args.output} ({args.output.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
