"""The memory and processor time that Linux control groups, and so containers, leave this process."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")  # entries of `memory.stat`


def _read(path: Path) -> str:
    """A file's text, or nothing: which files exist depends on the system, the version and the controllers."""
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The numbers in some files. "max" and -1, which stand for no limit, are left out."""
    return [int(word) for path in paths for word in _read(path).split() if word.isdecimal()]


def _unescape(path: str) -> str:
    """Undo the octal escapes that `mountinfo` has for spaces and the like."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _mounts(controller: str) -> Iterator[tuple[str, Path]]:
    """The group at the top of each mount of a controller's hierarchy, and its folder. Version 2's controller is ""."""
    for line in _read(PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        is_version_1_mount = kind == "cgroup" and controller in options.split(",")
        is_wanted = is_version_1_mount if controller else kind == "cgroup2"
        if is_wanted:
            top, folder = mount.split(" ")[3:5]
            yield _unescape(top), Path(_unescape(folder))


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of each visible group above it, all of whose limits apply."""
    for line in _read(PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(name)
        for top, folder in _mounts(controller if controllers else ""):
            if group.is_relative_to(top) and ".." not in group.parts:
                inside = group.relative_to(top)
                yield from (folder / level for level in (inside, *inside.parents))


def _memory_groups() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and how much of it is taken by memory that the kernel cannot reclaim."""
    for folder in _folders("memory"):
        stats = {}
        for line in _read(folder / "memory.stat").splitlines():
            name, size = line.split()
            stats[name] = int(size)
        limits = _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
        if "hierarchical_memory_limit" in stats:  # version 1 also tells of the groups that a container cannot see
            limits.append(stats["hierarchical_memory_limit"])
        used = sum(_numbers(folder / "memory.current", folder / "memory.usage_in_bytes"))
        # In version 1, only the totals include the groups below.
        reclaimable = sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in RECLAIMABLE)
        if limits:
            yield min(limits), max(0, used - reclaimable)


def total_memory(host_bytes: int) -> int:
    """The host's memory in bytes, or the tightest limit if that is less."""
    limits = [limit for limit, _ in _memory_groups()]
    return min([host_bytes, *limits])


def free_memory(host_bytes: int) -> int:
    """The host's free memory in bytes, or the least that a group has left if that is less."""
    remaining = [max(0, limit - taken) for limit, taken in _memory_groups()]
    return min([host_bytes, *remaining])


def cpu_quota(host_cpus: int) -> int:
    """The host's processors, or as many as the tightest quota can keep busy if that is fewer."""
    counts = [host_cpus]
    for folder in _folders("cpu"):
        numbers = _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            counts.append(math.ceil(quota / period))
    return min(counts)
