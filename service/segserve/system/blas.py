"""Holds BLAS to a number of threads while segserve works inside somebody else's program."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_limits: list[int] = []
"""The limit of each call that is under way."""
_originals: list[int] = []
"""The program's own number for each library, from before those calls."""
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from another thread.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """BLAS has one setting for the process. So the lowest limit holds, until the last call ends."""
    with _lock:
        if not _limits:
            _originals[:] = [library.num_threads for library in _libraries()]
        _limits.append(most)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(most)
            _apply()


def _apply() -> None:
    for library, original in zip(_libraries(), _originals, strict=True):
        wanted = min([original, *_limits])
        if library.num_threads != wanted:
            _let_any_thread_set(library)
            library.set_num_threads(wanted)
            _let_any_thread_set(library)


def _let_any_thread_set(library: Any) -> None:
    """Newer releases of threadpoolctl ignore every thread but the first that sets a number."""
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread(force=True)


@cache
def _libraries() -> list[Any]:
    """Finding them takes milliseconds. NumPy's and OpenCV's are loaded before the first call."""
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in found if library.num_threads]
