"""The token cache: a corpus is tokenized once and memory-mapped ever after.

A cache is a folder named after all that decides its content. It takes that name only when it is complete.
"""

import hashlib
import json
import os
import struct
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from fp8lightning.app.data.encoding import Encoder, Tally
from fp8lightning.app.data.source import Source
from fp8lightning.app.errors import require
from fp8lightning.app.run_folder import write_json
from fp8lightning.app.tokenizer import tokenizer_digest
from fp8lightning.distributed import atomic

FORMAT = 2  # 1 has the same files, and no tally
# For each passage: where its tokens lie, how many come before its first target, and a hash of them.
_PASSAGE = np.dtype([("start", "<i8"), ("stop", "<i8"), ("prompt", "<i8"), ("hash", "<u8")])
_FILES = ("tokens.bin", "targets.bin", "passages.bin")
_FLAGS_AT_ONCE = 2**22


class Corpus:
    """A finished cache. `targets` flags the tokens that carry loss, and is None if all do."""

    def __init__(self, folder: Path) -> None:
        about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
        self.folder = folder
        self.digest: str = about["digest"]
        self.largest_token: int = about["largest_token"]
        self.tokens = np.memmap(folder / "tokens.bin", about["dtype"], "r")
        self.passages = np.memmap(folder / "passages.bin", _PASSAGE, "r")
        self.targets = np.memmap(folder / "targets.bin", bool, "r") if about["sizes"]["targets.bin"] else None
        self.tally = Tally(**about["tally"]) if "tally" in about else None

    def count_targets(self, start: int, stop: int) -> int:
        """Read from the file, so that a count over the whole corpus leaves none of it resident."""
        file, starts = self.folder / "targets.bin", range(start, stop, _FLAGS_AT_ONCE)
        chunks = (np.fromfile(file, bool, min(_FLAGS_AT_ONCE, stop - at), offset=at) for at in starts)
        return int(sum(map(np.count_nonzero, chunks)))


def load_corpus(source: Source, tokenizer: PreTrainedTokenizerBase, cache_dir: str | None) -> Corpus:
    """The cached tokens, made first if need be. Ranks and jobs that want the same ones take turns."""
    folder = _root(cache_dir) / f"tokens-v{FORMAT}-{_key(source, tokenizer)}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_complete(folder):
            with atomic.replacing(folder) as draft:
                draft.mkdir(mode=0o700)  # tokens are as private as their text
                _write(draft, source, tokenizer)
    return Corpus(folder)


def find_corpus(cache_dirs: list[str | None], version: int, digest: str) -> Corpus | None:
    folders = (folder for root in map(_root, cache_dirs) for folder in root.glob(f"tokens-v{version}-*/"))
    readable = (folder for folder in folders if os.access(folder, os.R_OK))  # other users' are private
    return next((c for c in map(Corpus, filter(_is_complete, readable)) if c.digest == digest), None)


def _root(cache_dir: str | None) -> Path:
    return Path(
        cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fp8lightning"
    ).expanduser()


def _key(source: Source, tokenizer: PreTrainedTokenizerBase) -> str:
    names = ("format", "column", "prompt_column", "encoding", "keep_blank_lines", "skip_bad_records")
    parts = [
        source.identity(),
        [getattr(source.settings, name) for name in names],
        tokenizer_digest(tokenizer),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _FILES}


def _is_complete(folder: Path) -> bool:
    try:
        return json.loads((folder / "about.json").read_text(encoding="utf-8"))["sizes"] == _sizes(folder)
    except (FileNotFoundError, ValueError):
        return False


def _write(folder: Path, source: Source, tokenizer: PreTrainedTokenizerBase) -> None:
    encoder = Encoder(source, tokenizer)
    dtype = "<u2" if encoder.largest_token < 2**16 else "<u4"
    digest, count, largest = hashlib.sha256(), 0, 0
    with ExitStack() as stack:
        files: list[Any] = [stack.enter_context((folder / name).open("wb")) for name in _FILES]
        title = f"Tokenizing {len(source.listing.files)} file(s)"
        bar = stack.enter_context(tqdm(desc=title, total=source.size, unit="B", unit_scale=True))
        for passage in encoder.passages(bar.update):
            tokens = passage.tokens.astype(dtype).tobytes()
            # Nothing predicts the first token, so it is never a target.
            targets = b"" if passage.targets is None else b"\0" + passage.targets[1:].tobytes()
            prompt = targets.find(1, 1) % (len(targets) + 1) if targets else 0
            fingerprint = hashlib.sha256(tokens).digest()[:8]
            entry = struct.pack("<3q", count, count + len(passage.tokens), prompt) + fingerprint
            for file, content in zip(files, (tokens, targets, entry), strict=True):
                file.write(content)
            digest.update(entry + targets)
            count += len(passage.tokens)
            largest = max(largest, int(passage.tokens.max(initial=0)))
        for file in files:
            file.flush()
            os.fsync(file.fileno())
    tally = encoder.tally
    skipped = f"Every record was skipped. The first: {tally.first_skipped}" if tally.skipped else None
    require(count, skipped or f"{source.settings.label} holds no text. Check data.path and data.column.")
    about = {"dtype": dtype, "digest": digest.hexdigest(), "largest_token": largest, "sizes": _sizes(folder)}
    write_json(folder / "about.json", {"format": FORMAT} | about | {"tally": asdict(tally)})
