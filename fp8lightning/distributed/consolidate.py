"""Turn a sharded checkpoint folder into a single Lightning checkpoint file, with or without FP8 state."""

# Help and wrong arguments need no torch.
__lazy_modules__ = ["fp8lightning.distributed.checkpoint", "fp8lightning.distributed.plain_checkpoint"]

import argparse
import pickle
from collections.abc import Sequence
from pathlib import Path

from fp8lightning.distributed.checkpoint import load_whole, save_file
from fp8lightning.distributed.plain_checkpoint import leave_fp8


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fp8lightning.distributed.consolidate", description=__doc__
    )
    parser.add_argument("checkpoint", type=Path, help="a folder that FP8FSDPStrategy saved, or a file")
    parser.add_argument("output", type=Path, help="the file to write")
    state = parser.add_mutually_exclusive_group()
    state.add_argument("--model-only", action="store_true", help="leave out the optimizers' state")
    state.add_argument(
        "--leave-fp8", action="store_true", help="decode FP8 state, for torch's Adam and AdamW"
    )
    parser.add_argument("--trust", action="store_true", help="allow pickled objects (weights_only=False)")
    args = parser.parse_args(arguments)
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another name, or remove it first.")

    try:
        if args.leave_fp8:
            leave_fp8(args.checkpoint, args.output, weights_only=not args.trust)
        else:
            save_file(load_whole(args.checkpoint, not args.trust, model_only=args.model_only), args.output)
    except pickle.UnpicklingError as error:
        parser.error(
            f"{args.checkpoint} holds more than tensors. If you trust its source, add --trust.\n{error}"
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Wrote {args.output} ({args.output.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
