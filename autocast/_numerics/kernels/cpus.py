"""How many CPUs this process may keep busy."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available_cpus() -> int:
    """Return the number of CPUs in the affinity mask, but no more than the CPU quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, cpu_quota() or count or 1)


@functools.cache
def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """Return the least quota of a process's cgroups and their ancestors, in CPUs rounded up."""
    return min(filter(None, map(_quota_of, _cgroup_folders(process))), default=None)


def _read(path: Path) -> str:
    """Return a file's text, or nothing on a system that does not have it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """Yield the folders of the cgroups that may hold a quota. proc(5) describes the two files."""
    groups = {}  # by the type of their file system
    for controllers, group in re.findall(r"(?m)^\d+:([^:\n]*):(.*)", _read(process / "cgroup")):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    mounts = re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (\S+) ", _read(process / "mountinfo"))
    for root, mount_point, kind in mounts:
        # A container sees only a part of the tree, whose top is `root`.
        if kind in groups and groups[kind].is_relative_to(_unescape(root)):
            own = groups[kind].relative_to(_unescape(root))
            yield from (Path(_unescape(mount_point), x) for x in (own, *own.parents))


def _quota_of(folder: Path) -> int | None:
    version_1 = (_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    # Without a quota, the first number is "max" or -1.
    found = re.match(r"(\d+)\s+(\d+)", _read(folder / "cpu.max") or " ".join(version_1))
    return math.ceil(int(found[1]) / int(found[2])) if found else None
