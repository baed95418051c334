"""Time the preparing of data, from file to token cache, against the bare tokenizer on the same texts.

python scripts/corpus_speed.py data.path=chats.jsonl data.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct

The bare tokenizer gets the texts in memory, already rendered, 1000 at a time.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable

from fp8lightning.app.configs import compose
from fp8lightning.app.data.cache import load_corpus
from fp8lightning.app.data.encoding import Encoder
from fp8lightning.app.data.source import Source
from fp8lightning.app.data.tokenizing import Text
from fp8lightning.app.errors import exit_on_user_error
from fp8lightning.app.tokenizer import load_tokenizer


def timed(work: Callable[[], None]) -> tuple[float, float]:
    """Seconds on the clock, and of all cores together."""
    clock, cores = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - clock, time.process_time() - cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="+", help="train.py's, as key=value")
    parser.add_argument("--repeats", type=int, default=5, help="rounds of both, of which the median counts")
    options = parser.parse_intermixed_args()
    settings = compose(options.overrides)
    tokenizer = load_tokenizer(settings)
    items = Encoder(Source(settings.data), tokenizer).items(lambda _: None)
    texts = [item.text for item in items if isinstance(item, Text)]

    def bare() -> None:
        for batch in itertools.batched(texts, 1000):
            tokenizer(list(batch), add_special_tokens=False, return_attention_mask=False, verbose=False)

    def ours() -> None:
        with tempfile.TemporaryDirectory() as cache:
            load_corpus(Source(settings.data), tokenizer, cache)

    rounds = [(timed(bare), timed(ours)) for _ in range(options.repeats)]
    # Each round times the two in turn, so that a busy machine slows both.
    seconds = statistics.median(mine[0] for _, mine in rounds)
    clock, cores = (statistics.median(theirs[n] / mine[n] for theirs, mine in rounds) for n in (0, 1))
    print(
        f"{len(texts):,} texts of {sum(map(len, texts)) // len(texts):,} characters in {seconds:.1f} s: "
        f"{clock:.0%} of the bare tokenizer's speed, and {cores:.0%} in CPU time"
    )


if __name__ == "__main__":
    with exit_on_user_error():
        main()
