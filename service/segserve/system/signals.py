"""Stopping a command by an exception, which lets it remove what it was writing."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """In this block SIGTERM and SIGHUP raise SystemExit, unless they are ignored, as by nohup."""
    if os.name != "posix":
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
