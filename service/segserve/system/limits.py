"""The cores and memory that this process may use, by its cgroup and its CPU affinity."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MB = 1 << 20


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, v1 and v2: a limit on any of them binds it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (mount / folder for folder in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files; none where a file is absent or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores(root: Path = Path("/")) -> int:
    cores = os.cpu_count() if sys.platform == "darwin" else len(psutil.Process().cpu_affinity())
    limits = [cores or 1]
    for folder in _cgroup_folders("cpu", root):
        quota = _numbers(folder, "cpu.max")
        quota = quota or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    """The cgroup's limit in bytes, else half of physical memory."""
    physical: int = psutil.virtual_memory().total
    limits = [
        limit
        for folder in _cgroup_folders("memory", root)
        for limit in _numbers(folder, "memory.max") + _numbers(folder, "memory.limit_in_bytes")
        if limit < physical
    ]
    return min(limits, default=physical // 2)


def has_bfloat16() -> bool:
    """Whether the processor has instructions for it. Only Linux is asked."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())
