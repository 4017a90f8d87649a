"""The cores and memory that this process may really use, and how it keeps to them."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import psutil
from threadpoolctl import threadpool_limits

MB = 1 << 20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_PROCESS = psutil.Process()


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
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


def resident_memory() -> int:
    return int(_PROCESS.memory_info().rss)


def trim_heap() -> None:
    """Give freed memory back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def tune_process() -> None:
    """Process-wide choices, made by our commands and never by `segserve.load`."""
    # Requests are the unit of parallel work; pools inside OpenCV and BLAS would only compete.
    cv2.setNumThreads(1)
    threadpool_limits(1)
    # A bad file is the client's news, not the log's. OpenCV 4 has this call at its top level.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    if _GLIBC:
        # One heap that keeps image-sized blocks: the next request reuses them with no page
        # faults, and idle threads do not each sit on their own.
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        _GLIBC.mallopt(arena_max, 1)
        _GLIBC.mallopt(mmap_threshold, 16 * MB)
        _GLIBC.mallopt(trim_threshold, 64 * MB)
