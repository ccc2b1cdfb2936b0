"""The caches of graphs, plans and kernels."""

from torch_kiln._extension import core

__all__ = ["clear_cache", "get_num_cached_compilation_graph"]


def get_num_cached_compilation_graph() -> int:
    """Return the number of graphs in memory. New sizes for the same operators add none."""
    return core.graph_count()


def clear_cache() -> None:
    """Empty the memory caches."""
    core.clear_caches()
