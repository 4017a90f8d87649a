"""The process's heap: how large it is, how it is tuned, and giving it back."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import cv2
import psutil
from threadpoolctl import threadpool_limits

from segserve.system.limits import MB

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # These are mallopt's parameters.
_LARGEST_HEAP_BLOCK = 16 * MB
_arenas: list[Callable[[], None]] = []
_loads: list[object] = []
_tuned = False


def resident_memory() -> int:
    return int(_process(os.getpid()).memory_info().rss)


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def register_arena(shrink: Callable[[], None]) -> None:
    """Have `release_idle_memory` call this, for a library that keeps freed blocks of its own."""
    _arenas.append(shrink)


def release_idle_memory() -> None:
    """Give back what the arenas and the heap keep for the next request."""
    for shrink in _arenas:
        shrink()
    trim_heap()


def free_promptly() -> None:
    """Have large blocks go back to the system as they are freed.

    This is for a caller's own program at its limit, whose threads' heaps cannot be trimmed.
    """
    if _GLIBC and not _tuned:
        _GLIBC.mallopt(_MMAP_THRESHOLD, MB)
        _GLIBC.mallopt(_TRIM_THRESHOLD, MB)


@contextmanager
def mapping_large_blocks() -> Iterator[None]:
    """Keep large blocks off the heap while a model loads, since its weights would leave holes."""
    if not (_GLIBC and _tuned):
        yield
        return
    _loads.append(None)
    _GLIBC.mallopt(_MMAP_THRESHOLD, MB // 4)
    try:
        yield
    finally:
        _loads.pop()
        if not _loads:
            _GLIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)


def trim_heap() -> None:
    """Give freed memory back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def tune_process() -> None:
    """Process-wide choices, made by our commands and never by `segserve.load`."""
    global _tuned
    _tuned = True
    # Requests are the unit of parallel work; pools inside OpenCV and BLAS would only compete.
    cv2.setNumThreads(1)
    threadpool_limits(1)
    # A bad file is reported to the client, not logged. OpenCV 4 has this call at its top level.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    if _GLIBC:
        # With one heap that keeps image-sized blocks, the next request reuses them with no page
        # faults, and idle threads do not each hold a heap of their own.
        _GLIBC.mallopt(_ARENA_MAX, 1)
        _GLIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 64 * MB)
