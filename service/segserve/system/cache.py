"""The one cache of computed tables, which is bounded in bytes."""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from cachetools import LRUCache

from segserve.system.limits import MB

P = ParamSpec("P")
T = TypeVar("T")
CACHE_BYTES = 8 * MB
_ENTRY_BYTES = 2048  # An entry's key and Python objects take about this much.
_entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(CACHE_BYTES, lambda entry: entry[1])
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from another thread.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def cached(size_of: Callable[[Any], int]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keep a function's recent results. `size_of` gives the bytes that one keeps alive."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def lookup(*arguments: P.args, **named: P.kwargs) -> T:
            key = (function, arguments, *named.items())
            with _lock:
                entry = _entries.get(key)
            value: T = entry[0] if entry else function(*arguments, **named)
            if not entry:
                with _lock, suppress(ValueError):  # The cache refuses what is larger than itself.
                    _entries[key] = value, size_of(value) + _ENTRY_BYTES
            return value

        return lookup

    return decorate
