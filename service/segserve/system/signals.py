"""Stopping a command by an exception, which lets it remove what it was writing."""

import math
import signal
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

T = TypeVar("T")
_STEP_SECONDS = 0.2


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """In this block SIGTERM and SIGHUP raise SystemExit, unless they are ignored, as by nohup.

    Windows has neither, and there Ctrl+Break does as Ctrl+C does.
    """
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
        yield
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _exit)
    try:
        yield
    finally:
        signal.alarm(0)


def _exit(number: int, _: object) -> None:
    # Some libraries swallow any exception while they are imported, so it is raised again each second.
    def again(*_: object) -> None:
        signal.alarm(1)
        if sys.exception() is None:  # Otherwise the command is cleaning up, and may finish that.
            sys.exit(128 + number)

    signal.signal(signal.SIGALRM, again)
    signal.alarm(1)
    sys.exit(128 + number)


def wait_for_any(futures: Collection[Future[T]], seconds: float | None = None) -> set[Future[T]]:
    """Wait until a future is done or the time is up, and return those that are done.

    It waits in short steps, since on Windows Ctrl+C does not interrupt a wait.
    """
    deadline = monotonic() + (math.inf if seconds is None else seconds)
    while True:
        step = min(_STEP_SECONDS, deadline - monotonic())
        done = wait(futures, max(0, step), FIRST_COMPLETED).done
        if done or not futures or step <= 0:
            return done
