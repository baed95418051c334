"""Train a causal language model: `python train.py --help`."""

from fp8lightning.app.cli import main

if __name__ == "__main__":
    main()
