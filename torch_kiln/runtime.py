"""The caches of graphs, plans, kernels and packed weights."""

import operator
import os

from torch_kiln._extension import core

__all__ = [
    "clear_cache",
    "get_num_cached_compilation_graph",
    "initialize_cache",
    "set_packed_weight_limit",
]


def get_num_cached_compilation_graph() -> int:
    """Return the number of graphs in memory. New sizes for the same operators add none."""
    return core.graph_count()


def initialize_cache(path: str | os.PathLike[str] | None, readonly: bool = False) -> None:
    """Keep kernels in the folder `path` from now on, or with None only in memory."""
    folder = b"" if path is None else os.fsencode(os.path.expanduser(path))  # noqa: PTH111
    if path is not None and (not folder or b"\0" in folder):
        raise ValueError(f"expected the name of a folder, or None, got {path!r}")
    core.move_disk_cache(folder, bool(readonly))


def clear_cache() -> None:
    """Empty the memory caches. The disk cache stays as it is."""
    core.clear_caches()


def set_packed_weight_limit(nbytes: int) -> None:
    """Keep at most `nbytes` of packed copies of weights, and none with 0. The default is 1 GiB."""
    if not 0 <= operator.index(nbytes) < 2**62:
        raise ValueError(f"expected a number of bytes from 0 to 2**62, got {nbytes}")
    core.set_packed_limit(nbytes)
