"""Tokenizing texts of any length in batches, and marking the tokens of given spans of characters."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from fp8lightning.app.data.layouts import Passage
from fp8lightning.app.tokenizer import BYTES

# The tokenizer spreads a batch over every core.
_BATCH_CHARACTERS = 2**18 * min(os.cpu_count() or 1, 32)
# It needs some 200 bytes for each character of one text, so longer ones are cut.
_LONGEST_TEXT = 2**17
_CONTEXT_CHARACTERS = 16

Spans = list[tuple[int, int]]


@dataclass(slots=True)
class Text:
    text: str
    spans: Spans | None = None  # the characters that carry loss; None: all of them
    before: str = ""  # the text that this one continues
    opening: tuple[int, ...] = ()  # tokens to put in front, which carry no loss if there are spans
    ending: tuple[int, ...] = ()  # and behind, which do
    is_continued: bool = False  # by the next text, in the same passage


def tokenize(items: Iterable[Text | Passage], tokenizer: PreTrainedTokenizerBase) -> Iterator[Passage]:
    """A passage for each item, in order."""
    encoder = _Encoder(tokenizer)
    parts: list[Passage] = []
    for batch in _batches(items):
        encodings = iter(encoder.encode([item for item in batch if isinstance(item, Text)]))
        for item in batch:
            if isinstance(item, Passage):
                yield item
                continue
            parts.append(encoder.passage(item, next(encodings)))
            if not item.is_continued:
                yield parts[0] if len(parts) == 1 else _joined(parts)
                parts = []
        del encodings  # before the next batch's are made


def _batches(items: Iterable[Text | Passage]) -> Iterator[list[Text | Passage]]:
    batch: list[Text | Passage] = []
    size = 0
    for item in items:
        for piece in _pieces(item) if isinstance(item, Text) and len(item.text) > _LONGEST_TEXT else (item,):
            batch.append(piece)
            # The tokenizer spends something on even an empty text.
            size += 100 + len(piece.text if isinstance(piece, Text) else piece.tokens)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


def _pieces(item: Text) -> Iterator[Text]:
    text, before, start = item.text, item.before, 0
    while start < len(text):
        end = min(len(text), start + _LONGEST_TEXT)
        if end < len(text):
            # Tokens seldom cross from a word into the white space after it.
            middle = start + _LONGEST_TEXT // 2
            space = max(text.rfind(mark, middle, end) for mark in " \n")
            end = middle + len(text[middle:space].rstrip()) if space >= 0 else end
        spans = item.spans and [(a - start, b - start) for a, b in item.spans if a < end and b > start]
        is_last = end == len(text)
        opening, ending = () if start else item.opening, item.ending if is_last else ()
        yield Text(text[start:end], spans, before, opening, ending, not is_last)
        before, start = text[end - _CONTEXT_CHARACTERS : end], end


def _joined(parts: list[Passage]) -> Passage:
    targets = [part.targets for part in parts if part.targets is not None]
    return Passage(
        np.concatenate([part.tokens for part in parts]), np.concatenate(targets) if targets else None
    )


class _Encoder:
    """A text that continues another is tokenized behind that one's end, whose tokens are then dropped.

    Alone, it would get the space that SentencePiece puts at the start of every text.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.is_bytes = tokenizer, tokenizer.name_or_path == BYTES
        self.core = getattr(tokenizer, "backend_tokenizer", None)
        self._alone("")  # clears any truncation or padding that the tokenizer was saved with

    def _alone(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode(self, batch: list[Text]) -> list[Any]:
        """For each text its tokens, the library's encoding if it has offsets, and what precedes it there."""
        has_spans = any(item.spans is not None for item in batch)
        if self.is_bytes and not has_spans:
            return [(np.frombuffer(item.text.encode(), np.uint8), None, "", 0) for item in batch]
        contexts = [item.before[-_CONTEXT_CHARACTERS:] for item in batch]
        texts = [context + item.text for context, item in zip(contexts, batch, strict=True)]
        results = []
        for item, context, (tokens, found) in zip(batch, contexts, self._run(texts, has_spans), strict=True):
            known = self._alone(context) if context else []
            if tokens[: len(known)] != known:  # a token crosses the cut
                (tokens, found), context, known = self._run([item.text], has_spans)[0], "", []
            results.append((tokens, found, context, len(known)))
        return results

    def _run(self, texts: list[str], with_offsets: bool) -> list[tuple[list[int], Any]]:
        if self.core is None:
            return [(self._alone(text), None) for text in texts]
        encode = self.core.encode_batch if with_offsets else self.core.encode_batch_fast
        return [
            (found.ids, found if with_offsets else None) for found in encode(texts, add_special_tokens=False)
        ]

    def passage(self, item: Text, result: Any) -> Passage:
        ids, encoding, context, skipped = result
        front, length = len(item.opening), len(ids) - skipped
        tokens = np.empty(front + length + len(item.ending), np.uint32)
        tokens[front : front + length] = ids[skipped:] if skipped else ids
        if front or item.ending:
            tokens[:front], tokens[front + length :] = item.opening, item.ending
        if item.spans is None:
            return Passage(tokens)
        targets = np.zeros(len(tokens), bool)
        targets[front + length :] = True
        for start, end in item.spans:
            first, last = self._covering(ids, encoding, item.text, context, start, end)
            targets[front + max(0, first - skipped) : front + max(0, last - skipped)] = True
        return Passage(tokens, targets)

    def _covering(
        self, ids: list[int], encoding: Any, text: str, context: str, start: int, end: int
    ) -> tuple[int, int]:
        """The range of the tokens that hold any of these characters of the text."""
        is_to_the_end, start, end = end >= len(text), len(context) + max(0, start), len(context) + end
        if encoding is None:  # a tokenizer written in Python gives no offsets
            head, body = (self._alone((context + text)[:cut]) for cut in (start, end))
            same = [ours == theirs for ours, theirs in zip(head, ids, strict=False)]
            return [*same, False].index(False), min(len(body), len(ids))
        indices, characters = range(len(ids)), encoding.token_to_chars
        first = bisect_right(indices, start, key=lambda index: characters(index)[1])
        return first, len(ids) if is_to_the_end else bisect_left(indices, end, key=lambda i: characters(i)[0])
