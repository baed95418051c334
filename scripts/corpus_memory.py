"""Measure train.py's peak memory on JSON Lines corpora of several sizes, tokenizing included.

python scripts/corpus_memory.py --megabytes 100,1000 data.tokenizer=HuggingFaceTB/SmolLM2-135M
"""

import argparse
import itertools
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

DOCUMENT_CHARACTERS = 4000


def write_corpus(path: Path, megabytes: int) -> None:
    """Python's standard library over and over, in numbered documents, so that no two are the same."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    with path.open("wb") as file:
        for number, start in enumerate(itertools.cycle(range(0, len(text), DOCUMENT_CHARACTERS))):
            if file.tell() >= megabytes * 10**6:
                return
            document = f"{number}\n{text[start : start + DOCUMENT_CHARACTERS]}"
            file.write(json.dumps({"text": document}).encode() + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="train.py's, as key=value")
    parser.add_argument("--megabytes", type=lambda sizes: map(int, sizes.split(",")), default="100,1000")
    options = parser.parse_intermixed_args()
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(Path(scratch, "corpus.jsonl"), megabytes)
            words = [
                f"data.path={scratch}/corpus.jsonl",
                f"data.cache_dir={scratch}",
                f"output_dir={scratch}/run",
            ]
            words += [
                "recipe=cpu",
                "trainer.max_steps=10",
                "data.batch_size=2",
                "logger=none",
                "export=false",
            ]
            subprocess.run(
                [sys.executable, "-m", "fp8lightning", *words, *options.overrides],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            summary = json.loads(Path(scratch, "run", "summary.json").read_text(encoding="utf-8"))
        print(
            f"{megabytes} MB: peak resident memory {summary['peak_memory_bytes'] / 2**20:.0f} MiB", flush=True
        )


if __name__ == "__main__":
    main()
