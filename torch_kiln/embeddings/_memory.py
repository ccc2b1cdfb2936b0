"""Whether a file is small enough to map."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

_PROCESS_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_RSS)
_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# The limit's file by the controllers of a hierarchy, for versions 2 and 1 of control groups.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _group_limits() -> Iterator[int]:
    """Those of this process's control groups, as a container or a batch system sets them."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in _LIMIT_FILES:
            continue
        own = Path(group).relative_to("/")
        for each in (own, *own.parents):
            file = _GROUPS / controllers / each / _LIMIT_FILES[controllers]
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def fits_in_memory(size: int) -> bool:
    """Mapped pages count as resident, so a process with a limit of its own gets none."""
    if any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in _PROCESS_LIMITS):
        return False
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 2 * size <= min([machine, *_group_limits()])
