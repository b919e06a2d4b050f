"""The limits that containers and SLURM set through cgroups, version 1 or 2. Elsewhere there are none."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

UNLIMITED = 2**60
"""Version 1 spells "no limit" as a number near 2**63."""


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def _number(file: Path) -> int | None:
    text = _text(file).strip()
    return int(text) if text.isdigit() else None


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", _text(file), re.MULTILINE)}


@dataclass(frozen=True)
class Cgroup:
    """One controller's folders: this process's own, then its parents', whose limits bind it too."""

    folders: tuple[Path, ...] = ()
    version: int = 2

    def _memory_limits(self) -> list[tuple[Path, int]]:
        # Past `memory.high` nothing is killed, but the kernel throttles training to a standstill.
        names = ("memory.max", "memory.high") if self.version == 2 else ("memory.limit_in_bytes",)
        limits = ((folder, _number(folder / name)) for folder in self.folders for name in names)
        return [(folder, limit) for folder, limit in limits if limit is not None and limit < UNLIMITED]

    def memory_limit(self) -> int | None:
        return min((limit for _, limit in self._memory_limits()), default=None)

    def memory_left(self) -> int | None:
        return min((max(0, limit - self._memory_held(folder)) for folder, limit in self._memory_limits()), default=None)

    def _memory_held(self, folder: Path) -> int:
        """Use without the page cache, which the kernel gives up before it kills. Shared memory counts as held."""
        usage, prefix = ("memory.current", "") if self.version == 2 else ("memory.usage_in_bytes", "total_")
        stat = _counters(folder / "memory.stat")
        reclaimable = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        return max(0, (_number(folder / usage) or 0) - reclaimable)

    def oom_kills(self) -> int | None:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        counts = (_counters(folder / name).get("oom_kill") for folder in self.folders)
        return next((count for count in counts if count is not None), None)

    def cpu_quota(self) -> float | None:
        """In cores."""
        names = ("cpu.max",) if self.version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        pairs = ([word for name in names for word in _text(folder / name).split()] for folder in self.folders)
        return min((int(p[0]) / int(p[1]) for p in pairs if len(p) == 2 and p[0].isdigit()), default=None)


def find_cgroup(controller: str, process: Path = Path("/proc/self")) -> Cgroup:
    memberships = re.findall(r"^\d+:([^:]*):(.*)$", _text(process / "cgroup"), re.MULTILINE)
    paths = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    version, own = (1, paths[controller]) if controller in paths else (2, paths.get(""))
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _text(process / "mountinfo"), re.M)
    for root, point, kind, options in mounts:
        if own and (kind == "cgroup2" if version == 2 else controller in options.split(",")):
            # A container may know its group by the host's path, and yet have only that group mounted.
            inside = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else PurePosixPath()
            folders = (Path(point.replace("\\040", " ")) / part for part in (inside, *inside.parents))
            return Cgroup(tuple(folder for folder in folders if folder.is_dir()), version)
    return Cgroup()


@cache
def memory_cgroup() -> Cgroup:
    return find_cgroup("memory")


def oom_kill_count() -> int:
    """How many processes the kernel's OOM killer has ended in this cgroup; 0 where that cannot be read."""
    if (count := memory_cgroup().oom_kills()) is not None:
        return count
    try:  # The root group has no counter of its own; the whole system's stands for it.
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
