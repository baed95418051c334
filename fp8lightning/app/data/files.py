"""Finding the data files that a path, folder or glob names, and saying why the others are left out."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fp8lightning.app.errors import require

# Suffixes, and the names that pyarrow and Python give their formats.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zstd": "zstd"}
KINDS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines", ".jl"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
_ABOUT_THE_DATA = re.compile(
    r"(README|LICEN[CS]E)[._-].*|(?i:(readme|licen[cs]e)([._-][^._-]+){0,2})"
    r"|(?i:(changelog|copying|citation|requirements)(\.txt|\.md)?)"
    r"|(NOTICE|AUTHORS|CONTRIBUTING|VERSION|MANIFEST|Makefile|Dockerfile|(MD5|SHA\d+)SUMS|_SUCCESS)(\.txt|\.md)?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state)\.json|cache-[0-9a-f]{16}.*\.arrow"
)
_HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval", "evaluation"}
_RUN_OUTPUTS = {"run.json", "summary.json", "losses.json", "checkpoints", "model", "adapter"}
_RUN_OUTPUTS |= {"wandb", "csv", "tensorboard"}
# A folder that holds one of these is not data.
_MARKERS = {
    "generation_config.json": "a model",
    "tokenizer_config.json": "a model",
    "adapter_config.json": "a model",
    "passages.bin": "a token cache",
    "pyvenv.cfg": "a Python environment",
}


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)  # by the user, one by one: these are never left out
    left_out: dict[Path, str] = field(default_factory=dict)  # with the reason

    def leave_out(self, files: list[Path], reason: str) -> None:
        """Unless nothing would be left: the files are then what the user meant."""
        unwanted = set(files) - self.named
        if rest := [file for file in self.files if file not in unwanted]:
            self.files = rest
            self.left_out |= dict.fromkeys(sorted(unwanted), reason)


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for `train.jsonl.00.gz`."""
    suffixes = [s for s in map(str.lower, path.suffixes) if s not in COMPRESSIONS and not s[1:].isdigit()]
    return suffixes[-1] if suffixes else ""


def kind_of(path: Path) -> str:
    return KINDS.get(suffix_of(path), "text")


def find_files(paths: str | list[str] | None, key: str = "data.path") -> Listing:
    """Each file once, in an order that depends only on the names."""
    if paths is None:
        return Listing(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    listing = Listing()
    by_target: dict[Path, Path] = {}
    for entry in paths if isinstance(paths, list) else [paths]:
        for file in _expand(Path(str(entry)).expanduser(), key, listing):
            require(file.is_file(), f"{file} is not a regular file. Save the text to one.")
            by_target.setdefault(file.resolve(), file)
    listing.files = list(by_target.values())
    listing.left_out = {
        path: why for path, why in listing.left_out.items() if path.resolve() not in by_target
    }
    _refuse_copies([file for file in listing.files if file not in listing.named], key)
    return listing


def _expand(path: Path, key: str, listing: Listing) -> list[Path]:
    if path.exists() and not path.is_dir():
        listing.named.add(path)
        return [path]
    # Path.glob takes no absolute pattern.
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    require(matches, f"{key}: {path.absolute()} does not exist and matches no file.")
    found = Listing(left_out=listing.left_out)
    for match in matches:
        found.files += _in_folder(match, found.left_out) if match.is_dir() else [match]
    if not path.exists():
        found.leave_out([file for file in found.files if _is_in_a_run(file)], "written by a run")
        found.leave_out([file for file in found.files if _ABOUT_THE_DATA.fullmatch(file.name)], "not data")
    require(
        found.files,
        f"{key}: {path} holds no {', '.join(KINDS)} file of data. "
        f"For other text, give a glob such as '{path}/**/*.py'.",
    )
    return found.files


def _in_folder(folder: Path, left_out: dict[Path, str]) -> list[Path]:
    found = Listing(left_out=left_out)
    for file in _walk(folder, left_out):
        if reason := _why_not_data(file):
            left_out[file] = reason
        else:
            found.files.append(file)
    found.leave_out(_held_out(found.files, folder), "a held-out split")
    return found.files


def _held_out(files: list[Path], folder: Path) -> list[Path]:
    words = {file: _words(file.relative_to(folder)) for file in files}
    # The other words of each name that says "train".
    trained = {
        frozenset(part) - {"train", "of"} for parts in words.values() for part in parts if "train" in part
    }

    def is_split(part: list[str], file: Path) -> bool:
        others = frozenset(part) - {*_HELD_OUT, "of"}
        if _HELD_OUT.isdisjoint(part) or "train" in part:
            return False
        if others and any("train" in parent for parent in words[file]):
            return False
        # A text's title may hold such a word: `blood-test.txt` is a split only beside `blood-train.txt`.
        is_table_split = kind_of(file) != "text" and (bool(trained) or part[-1] in _HELD_OUT)
        return not others or others in trained or is_table_split

    return [file for file in files if any(is_split(part, file) for part in words[file])]


def _words(path: Path) -> list[list[str]]:
    """The words of each folder's name and of the file's, without its format."""
    ignored = {suffix[1:] for suffix in (*KINDS, *COMPRESSIONS)} | {"bz", ""}
    names = (part.lower().replace("training", "train") for part in path.parts)
    words = ((word.removesuffix("set") for word in re.findall(r"[^\W\d_]+", name)) for name in names)
    return [[word for word in part if word not in ignored] for part in words]


def _why_not_data(file: Path) -> str | None:
    if _ABOUT_THE_DATA.fullmatch(file.name) or file.name.startswith("~$"):
        return "not data"
    if suffix := suffix_of(file):
        return None if suffix in KINDS else "of another type"
    if file.is_file() and file.suffix.lower() not in COMPRESSIONS:
        with file.open("rb") as start:
            return "of another type" if b"\0" in start.read(1024) else None
    return None


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file() and (folder / ".lock").exists()


def _is_in_a_run(file: Path) -> bool:
    return any(part.name in _RUN_OUTPUTS and _is_run(part.parent) for part in (file, *file.parents))


def _walk(folder: Path, left_out: dict[Path, str]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()  # links may form a loop
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        seen.add(here.resolve())
        if here != folder and (markers := sorted(_MARKERS.keys() & names)):
            left_out[here], folders[:] = _MARKERS[markers[0]], []
            continue
        outputs = _RUN_OUTPUTS.intersection([*folders, *names]) if _is_run(here) else set()
        left_out |= {here / name: "written by a run" for name in sorted(outputs)}
        folders[:], names = (
            sorted(name for name in group if not name.startswith(".") and name not in outputs)
            for group in (folders, names)
        )
        folders[:] = [name for name in folders if (here / name).resolve() not in seen]
        yield from (here / name for name in names)


def _refuse_copies(files: list[Path], key: str) -> None:
    """`x.jsonl` beside `x.jsonl.gz` or `x.parquet` is most likely the same data, but only the user knows."""
    seen: dict[tuple[Path, bool], Path] = {}
    for file in files:
        plain = file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file
        is_table = KINDS.get(plain.suffix.lower(), "text") != "text"
        other = seen.setdefault((plain.with_suffix("") if is_table else plain, is_table), file)
        require(
            other == file,
            f"{other} and {file} look like copies of the same data. Remove one, or name the files "
            f"to read, as in '{key}=[{other},...]'.",
        )
