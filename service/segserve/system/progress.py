"""Telling a person at a terminal what a slow load is doing.

Progress is plain log lines, so several loads, and several workers, can share one terminal.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)
_QUIET_SECONDS = 2  # A load that is done by then says nothing.
_REPEAT_SECONDS = 10  # A long step is named again this often.
_POLL_SECONDS = 0.25


@dataclass
class _Load:
    """What a load is doing, and what was last said about it."""

    name: str
    began: float
    step: str = "reading its files"
    said: str = ""
    said_at: float = 0

    def report_until(self, done: threading.Event) -> None:
        while True:
            now = monotonic()
            is_news = self.step != self.said or now - self.said_at >= _REPEAT_SECONDS
            if is_news and now - self.began >= _QUIET_SECONDS:
                self.said = self.step
                self.said_at = now
                log.info("%s: loading for %d s: %s", self.name, now - self.began, self.said)
            if done.wait(_POLL_SECONDS):
                return


_is_shown = False
_loads: WeakKeyDictionary[object, _Load] = WeakKeyDictionary()
_current: ContextVar[_Load | None] = ContextVar("load", default=None)


def show(is_shown: bool) -> None:
    """Turn progress on or off for the process. It is off in a caller's own program."""
    global _is_shown
    _is_shown = is_shown


@contextmanager
def loading(name: str, owner: object) -> Iterator[None]:
    """Report on this part of a load. Parts with the same `owner` are timed as one load."""
    if not _is_shown or _current.get():
        yield
        return
    load = _loads.setdefault(owner, _Load(name, monotonic()))
    done = threading.Event()
    reporter = threading.Thread(target=load.report_until, args=[done], name="progress", daemon=True)
    token = _current.set(load)
    reporter.start()
    try:
        yield
    finally:
        _current.reset(token)
        done.set()
        reporter.join()


def step(text: str) -> None:
    """Say what this thread's load does from now on, as in "warming up"."""
    load = _current.get()
    if load:
        load.step = text
