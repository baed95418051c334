"""A run's output_dir: what it holds, and whether a command may continue it."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fp8lightning.app.errors import UserError, as_user_error, require
from fp8lightning.app.settings import Settings
from fp8lightning.distributed import atomic
from fp8lightning.formats import check_version

FORMAT = 2
TOKENS_DIGEST = "the tokens of data.path or data.name"

# The settings that decide the result. Data is compared by its tokens, so a corpus may move.
_FIXED = (
    *("seed", "model.name", "model.config.*", "lora.*", "optimizer.*", "schedule.*", "precision.*"),
    *(
        "data.seq_len",
        "data.batch_size",
        "data.sources.*.weight",
        "data.separate_documents",
        "validation.tokens",
    ),
    *("strategy.*_dtype", "trainer.gradient_clip_*"),
)
# These only trade speed for memory, patience or an exact validation.
_FREE = (
    "precision.cache_weights",
    "precision.fp8_eval",
    "precision.recompute_mlp",
    "precision.head_chunk",
    "precision.max_skipped_steps",
)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys of the command line."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def write_json(path: Path, value: Any) -> None:
    with atomic.replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    released = record["settings"]["data"] | {"digest": record["digests"][TOKENS_DIGEST]}
    record["settings"]["data"]["separate_documents"] = False
    return record | {"format": FORMAT, "released_data": released if record["trained"] else None}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.record_file = self.path / "run.json"
        self.summary_file = self.path / "summary.json"
        self.losses_file = self.path / "losses.json"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"

    def read(self, file: Path) -> dict[str, Any]:
        """One of the folder's JSON files, or nothing if it has not been written."""
        if not file.exists():
            return {}
        with as_user_error(f"Cannot read {file}", "Choose another output_dir."):
            return dict(json.loads(file.read_text(encoding="utf-8")))

    def record(self) -> dict[str, Any]:
        record = self.read(self.record_file)
        if record.get("format") == 1:
            record = _from_version_1(record)
        if record:
            with as_user_error("Cannot use this output_dir"):
                check_version(str(self.record_file), record.get("format"), FORMAT)
        return record

    def released_data(self) -> dict[str, Any] | None:
        """The data settings and the digest of the tokens, if 0.1 or 0.2 started this run."""
        return self.record().get("released_data")

    def checkpoint_for(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.ckpt"

    def saved_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.checkpoints.glob("step-" + "[0-9]" * 8 + ".ckpt"))

    def refuse_changes(self, settings: Settings, digests: dict[str, str] | None = None) -> None:
        """Raise unless these settings, and the data behind `digests`, continue what the folder holds."""
        record = self.record()
        if not record:
            ours = (self.summary_file, self.losses_file, self.checkpoints, self.model, self.adapter)
            taken = [path.name for path in ours if path.exists()]
            require(
                not taken,
                f"{self.path} holds {', '.join(taken)} but is not a run. Choose another output_dir.",
            )
        # A run that failed before its first step binds nothing: the corrected command may follow.
        if not record.get("trained"):
            return
        old, new = flatten(record["settings"]), flatten(asdict(settings))
        changes = [
            f"{key}: was {old.get(key)}, now {new.get(key)}"
            for key in sorted(old | new)
            if old.get(key) != new.get(key) and key not in _FREE and any(fnmatchcase(key, p) for p in _FIXED)
        ]
        if digests:
            known = record["digests"]
            changes += [f"{key}: changed" for key in known | digests if known.get(key) != digests.get(key)]
        if changes:
            raise UserError(
                f"{self.path} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Restore them to resume it, or choose another output_dir."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other jobs out. The wait is for the ranks of a job that has just been killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=5)
        except Timeout:
            raise UserError(
                f"Another job is running in {self.path}. Stop it, or choose another output_dir."
            ) from None
        with lock:
            yield

    def begin(self, settings: Settings, digests: dict[str, str], generation: dict[str, Any]) -> str:
        """Record the settings, and return the run's id, which stays the same however often it resumes."""
        record = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "trained": False} | self.record()
        record |= {"digests": digests, "generation": generation, "settings": asdict(settings)}
        write_json(self.record_file, record)
        return str(record["id"])

    def mark_trained(self) -> None:
        write_json(self.record_file, self.record() | {"trained": True})
