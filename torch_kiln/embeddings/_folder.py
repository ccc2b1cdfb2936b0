"""A folder's lock and description. The core reads and writes the rows."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import NamedTuple

from torch_kiln.embeddings._memory import fits_in_memory
from torch_kiln.embeddings._options import Options

# New folders have the last. A folder keeps its format, so the release that made it still opens it.
FORMATS = (1, 2)
DESCRIPTION = "tables.json"
# The description has this name until the other files are whole.
_UNFINISHED = DESCRIPTION + ".new"
_ROW_FILES = ("rows.bin", "commit.bin", "commit.bin.new")

_locks: set[int] = set()


def _forget_locks() -> None:
    """A data loader's worker that outlives a killed trainer must not keep the folder locked."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_forget_locks)


class Opening(NamedTuple):
    """csrc/python/embedding.cpp reads these by name."""

    path: bytes
    is_new: bool
    has_checksums: bool
    is_mapped: bool


class Folder:
    """Holds the folder's lock until `release`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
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
        self._is_making = False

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
        is_new = not (self.path / DESCRIPTION).exists()
        if is_new:
            self._begin({"format": FORMATS[-1], **wanted})
        has_checksums = is_new or self._check(wanted) >= 2
        # The file has two places for each row.
        is_mapped = fits_in_memory(2 * table_bytes) if options.mmap is None else options.mmap
        return Opening(bytes(self.path), is_new, has_checksums, is_mapped)

    def _begin(self, description: dict[str, object]) -> None:
        strays = [name for name in _ROW_FILES if (self.path / name).exists()]
        if strays and not (self.path / _UNFINISHED).exists():
            raise ValueError(f"{self.path} is damaged: it has {strays[0]} but no {DESCRIPTION}")
        self._is_making = True
        with (self.path / _UNFINISHED).open("w") as file:
            print(json.dumps(description), file=file, flush=True)
            os.fsync(file.fileno())
        os.fsync(self._descriptor)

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
        for name, value in wanted.items():
            if found.get(name) != value:
                raise ValueError(
                    f"{self.path} holds tables with {name}={found.get(name)!r}, not {value!r}"
                )
        return int(found["format"])

    def finish_making(self) -> None:
        self._is_making = False
        (self.path / _UNFINISHED).rename(self.path / DESCRIPTION)
        os.fsync(self._descriptor)

    def release(self) -> None:
        if self._is_making:
            for name in (*_ROW_FILES, _UNFINISHED):
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()
        _locks.remove(self._descriptor)
        # A child that has only just been forked still shares the descriptor.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)
