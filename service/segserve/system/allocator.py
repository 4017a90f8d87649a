"""The process's heap: how large it is, how it is tuned, and giving it back."""

import ctypes
import platform

import cv2
import psutil
from threadpoolctl import threadpool_limits

from segserve.system.limits import MB

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_PROCESS = psutil.Process()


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
    # A bad file is reported to the client, not logged. OpenCV 4 has this call at its top level.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    if _GLIBC:
        # With one heap that keeps image-sized blocks, the next request reuses them with no page
        # faults, and idle threads do not each hold a heap of their own.
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        _GLIBC.mallopt(arena_max, 1)
        _GLIBC.mallopt(mmap_threshold, 16 * MB)
        _GLIBC.mallopt(trim_threshold, 64 * MB)
