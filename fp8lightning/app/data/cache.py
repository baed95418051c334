"""The token cache: a corpus is tokenized once and memory-mapped ever after.

A cache is a folder named after all that decides its content. It takes that name only when it is complete.
"""

import hashlib
import json
import os
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from fp8lightning.app.data.encoding import encode
from fp8lightning.app.data.records import Source
from fp8lightning.app.errors import require
from fp8lightning.app.run_folder import write_json
from fp8lightning.app.settings import DataSettings
from fp8lightning.app.tokenizer import tokenizer_digest
from fp8lightning.distributed import atomic

FORMAT = 1
# For each passage: where its tokens lie, how many come before its first target, and a hash of them.
_PASSAGE = np.dtype([("start", "<i8"), ("stop", "<i8"), ("prompt", "<i8"), ("hash", "<u8")])
_FILES = ("tokens.bin", "targets.bin", "passages.bin")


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


def load_corpus(data: DataSettings, tokenizer: PreTrainedTokenizerBase) -> Corpus:
    """The cached tokens, made first if need be. Ranks and jobs that want the same ones take turns."""
    source = Source(data)
    root = Path(data.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fp8lightning")
    folder = root.expanduser() / f"tokens-v{FORMAT}-{_key(source, tokenizer)}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_complete(folder):
            with atomic.replacing(folder) as draft:
                draft.mkdir(mode=0o700)  # tokens are as private as their text
                _write(draft, source, tokenizer)
    return Corpus(folder)


def _key(source: Source, tokenizer: PreTrainedTokenizerBase) -> str:
    data = source.data
    # The change time catches an edit that keeps the size and restores the modification time.
    files = [
        (str(file.resolve()), file.name, (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file in source.files
    ]
    options = [data.format, data.columns, data.encoding, data.keep_blank_lines, data.split]
    return hashlib.sha256(json.dumps([files, options, tokenizer_digest(tokenizer)]).encode()).hexdigest()[:24]


def _sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size for name in _FILES}


def _is_complete(folder: Path) -> bool:
    try:
        return json.loads((folder / "about.json").read_text(encoding="utf-8"))["sizes"] == _sizes(folder)
    except (FileNotFoundError, ValueError):
        return False


def _write(folder: Path, source: Source, tokenizer: PreTrainedTokenizerBase) -> None:
    dtype = "<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4"
    digest, count, largest = hashlib.sha256(), 0, 0
    with ExitStack() as stack:
        files: list[Any] = [stack.enter_context((folder / name).open("wb")) for name in _FILES]
        title = f"Tokenizing {len(source.files)} file(s)"
        bar = stack.enter_context(tqdm(desc=title, total=source.size, unit="B", unit_scale=True))
        for passage in encode(source.records(bar.update), source.data.format, tokenizer):
            tokens = passage.tokens.astype(dtype).tobytes()
            targets = b"" if passage.targets is None else passage.targets.tobytes()
            # Nothing predicts the first token, so it is never a target.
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
    require(count, f"{source.data.name or source.data.path} holds no text. Check data.path and data.column.")
    about = {"dtype": dtype, "digest": digest.hexdigest(), "largest_token": largest, "sizes": _sizes(folder)}
    write_json(folder / "about.json", {"format": FORMAT} | about)
