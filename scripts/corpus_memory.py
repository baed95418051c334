"""Measure the peak memory of `train.py data`, which tokenizes and counts a corpus, by file type and size.

python scripts/corpus_memory.py --types jsonl,parquet --megabytes 100,1000 data.tokenizer=gpt2
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow
from pyarrow import ipc, parquet

DOCUMENT_CHARACTERS = 4000
TYPES = ("txt", "jsonl", "json", "csv", "tsv", "parquet", "arrow")


def documents(megabytes: int) -> Iterator[str]:
    """Python's standard library over and over, in numbered documents, so that no two are the same."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    starts = itertools.cycle(range(0, len(text), DOCUMENT_CHARACTERS))
    for number, start in zip(range(megabytes * 10**6 // DOCUMENT_CHARACTERS), starts, strict=False):
        yield f"{number}\n{text[start : start + DOCUMENT_CHARACTERS]}"


def write_corpus(path: Path, texts: Iterator[str]) -> None:
    if path.suffix in (".parquet", ".arrow"):
        schema = pyarrow.schema({"text": pyarrow.string()})
        with (parquet.ParquetWriter if path.suffix == ".parquet" else ipc.new_stream)(path, schema) as writer:
            for batch in itertools.batched(texts, 1000):
                writer.write_table(pyarrow.table({"text": batch}, schema))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            table = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            table.writerows(itertools.chain([("id", "text")], enumerate(texts)))
        elif path.suffix == ".json":
            file.writelines(f"{',' if n else '['}{json.dumps({'text': t})}\n" for n, t in enumerate(texts))
            file.write("]")
        else:
            file.writelines(t if path.suffix == ".txt" else json.dumps({"text": t}) + "\n" for t in texts)


def peak_mib(overrides: list[str]) -> float:
    command = [sys.executable, "-m", "fp8lightning", "data", *overrides]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("train.py data failed: see above.")
    return usage.ru_maxrss / 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="train.py's, as key=value")
    parser.add_argument("--megabytes", type=lambda sizes: map(int, sizes.split(",")), default="100,1000")
    parser.add_argument("--types", type=lambda names: names.split(","), default=TYPES, help=",".join(TYPES))
    options = parser.parse_intermixed_args()
    for kind, megabytes in itertools.product(options.types, options.megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(corpus := Path(scratch, f"corpus.{kind}"), documents(megabytes))
            peak = peak_mib([f"data.path={corpus}", f"data.cache_dir={scratch}", *options.overrides])
        print(f"{kind}, {megabytes} MB of text: peak resident memory {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
