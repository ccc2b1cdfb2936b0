"""A folder's lock and description. The core reads and writes the rows."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import NamedTuple

from torch_kiln._extension import core
from torch_kiln.embeddings._memory import fits_in_memory
from torch_kiln.embeddings._options import Options

# New folders get the latest. A folder keeps its format, so the release that made it can open it.
FORMATS = (1, 2)
DESCRIPTION = "tables.json"
# The description has this name until the other files are whole.
_UNFINISHED = DESCRIPTION + ".new"
COMMIT = "commit.bin"
STAGED = COMMIT + ".new"
_ROW_FILES = ("rows.bin", COMMIT, STAGED)
# The folder of each rank of sharded tables.
SHARD = "shard-{}"

_locks: set[int] = set()


def _forget_locks() -> None:
    """A data loader's worker that outlives a killed trainer must not keep the folder locked."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_forget_locks)


def _holds_shards(path: Path) -> bool:
    return any(path.glob(f"{SHARD.format('*')}/{DESCRIPTION}"))


def refuse_existing(storage: str | os.PathLike[str] | None) -> None:
    if storage is not None and (
        Path(storage, DESCRIPTION).exists() or _holds_shards(Path(storage))
    ):
        raise FileExistsError(f"{storage} already holds tables, which this would overwrite")


class Opening(NamedTuple):
    """csrc/python/embedding.cpp reads these by name."""

    path: bytes
    is_new: bool
    has_checksums: bool
    is_mapped: bool


class Folder:
    """Holds the folder's lock until `release`."""

    def __init__(self, path: str | os.PathLike[str], shard: object = None) -> None:
        if not os.fspath(path):
            raise ValueError("storage must name a folder, but it is empty")
        self.path = Path(path).absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self._owner = os.getpid()
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise RuntimeError(
                f"{self.path} is in use: it takes one writer at a time, so close() the other first"
            ) from None
        _locks.add(self._descriptor)
        self.is_held = True
        self._shard = shard
        self._is_making = self._has_made = False

    @property
    def is_inherited(self) -> bool:
        return self._owner != os.getpid()

    def prepare(self, options: Options, table_bytes: int) -> Opening:
        """Begin new tables, or check those that are there. Raises if the folder holds others."""
        wanted: dict[str, object] = {
            "specs": [list(spec) for spec in options.specs],
            "dtype": str(options.dtype).removeprefix("torch."),
            "optimizer": options.optimizer,
        }
        if self._shard is not None:
            wanted = {"shard": self._shard} | wanted
        is_new = not (self.path / DESCRIPTION).exists()
        if is_new:
            self._begin({"format": FORMATS[-1], **wanted})
        has_checksums = is_new or self._check(wanted) >= 2
        # The file has two places for each row.
        is_mapped = fits_in_memory(2 * table_bytes) if options.mmap is None else options.mmap
        return Opening(bytes(self.path), is_new, has_checksums, is_mapped)

    def _begin(self, description: dict[str, object]) -> None:
        if _holds_shards(self.path):
            raise ValueError(f"{self.path} holds sharded tables: open it with ShardedEmbeddingBags")
        strays = [name for name in _ROW_FILES if (self.path / name).exists()]
        if strays and not (self.path / _UNFINISHED).exists():
            raise ValueError(f"{self.path} is damaged: it has {strays[0]} but no {DESCRIPTION}")
        self._is_making = True
        with (self.path / _UNFINISHED).open("w") as file:
            print(json.dumps(description), file=file, flush=True)
            os.fsync(file.fileno())
        self.sync()

    def _check(self, wanted: dict[str, object]) -> int:
        """Return the folder's format."""
        path = self.path / DESCRIPTION
        try:
            found = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        if not isinstance(found, dict) or "format" not in found:
            raise ValueError(f"{path} is damaged: it names no format")
        if found["format"] not in FORMATS:
            raise ValueError(
                f"{self.path} has format {found['format']!r}, and this release of Kiln reads "
                f"formats {FORMATS[0]} to {FORMATS[-1]}"
            )
        for name, value in ({"shard": None} | wanted).items():
            if found.get(name) != value:
                raise ValueError(
                    f"{self.path} holds tables with {name}={found.get(name)!r}, not {value!r}"
                )
        return int(found["format"])

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def finish_making(self) -> None:
        self._is_making, self._has_made = False, True
        (self.path / _UNFINISHED).rename(self.path / DESCRIPTION)
        self.sync()

    def close(self, tables: core.Tables) -> None:
        try:
            tables.flush()
        finally:
            tables.close()
            self.release()

    def abandon(self) -> None:
        """Release the folder, and remove the tables if this object made them."""
        if self.is_held and self._has_made:
            (self.path / DESCRIPTION).rename(self.path / _UNFINISHED)
            self._is_making = True
        self.release()

    def release(self) -> None:
        if not self.is_held:
            return
        self.is_held = False
        if self._is_making:
            for name in (*_ROW_FILES, _UNFINISHED):
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()
        _locks.remove(self._descriptor)
        # A child that has only just been forked still shares the descriptor.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)
