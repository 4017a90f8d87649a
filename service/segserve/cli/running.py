"""A command's process, from its parsed arguments to its exit status."""

import os
import sys
import threading
from argparse import Namespace
from contextlib import suppress

from segserve import logs
from segserve.cli.arguments import settings_from
from segserve.errors import SegserveError, printable
from segserve.system.allocator import tune_process
from segserve.system.files import remove_partial_files
from segserve.system.signals import exiting_on_signals

_EXIT_SECONDS = 5


def run_command(arguments: Namespace) -> int:
    status = 1
    try:
        with exiting_on_signals():
            status = _run(arguments)
    except SystemExit as stop:
        status = int(stop.code or 0)
    finally:
        # An operator that never returns cannot be interrupted, and Python would wait for its thread.
        last_resort = threading.Timer(_EXIT_SECONDS, _abandon, [status])
        last_resort.daemon = True
        with suppress(RuntimeError):
            last_resort.start()
    return status


def _abandon(status: int) -> None:
    remove_partial_files()
    os._exit(status)


def _run(arguments: Namespace) -> int:
    try:
        settings = settings_from(arguments)
        logs.configure(settings)
        tune_process()
        status = int(arguments.run(arguments, settings))
        if sys.stdout:  # There is none if the command was started with it closed.
            sys.stdout.flush()  # A report that cannot be written is a failure too.
        return status
    except (SegserveError, OSError) as error:
        print(f"segserve: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
