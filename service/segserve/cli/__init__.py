"""The command line: one file for each command. Results go to stdout, and all else to stderr."""

import argparse
import io
import os
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from segserve import logs
from segserve.cli import add, aipp, check, evaluate, export, inspect, quantize, segment, serve
from segserve.cli.arguments import add_settings, settings_from
from segserve.errors import SegserveError, printable
from segserve.system.allocator import tune_process
from segserve.system.files import remove_partial_files
from segserve.system.signals import exiting_on_signals

_EXIT_SECONDS = 5
_COMMANDS = {
    "serve": serve,
    "segment": segment,
    "eval": evaluate,
    "add": add,
    "inspect": inspect,
    "check": check,
    "export": export,
    "quantize": quantize,
    "aipp": aipp,
}


class _StoreOnce(argparse.Action):
    """Refuses a second, different value, where argparse would drop the first in silence."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        value = self.const if self.nargs == 0 else values
        given = vars(namespace).setdefault("_given", set())
        if self.dest in given and getattr(namespace, self.dest) != value:
            # Neither value is quoted, since it may be a key.
            raise argparse.ArgumentError(self, "it is set twice, to different values; give it once")
        given.add(self.dest)
        setattr(namespace, self.dest, value)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("segserve", description="A model's own mask, over HTTP.")
    parser.add_argument("--version", action="version", version=f"segserve {version('segserve')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a later flag shares its start.
        own = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        # Before Python 3.14, argparse takes the -1,1 of `--range -1,1` for a flag.
        own._negative_number_matcher = re.compile(r"-\.?\d")
        own.register("action", None, _StoreOnce)
        own.register("action", "store", _StoreOnce)
        own.register("action", "store_const", partial(_StoreOnce, nargs=0))
        module.configure(own)
        add_settings(own, server=module is serve)
    return parser


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = make_parser().parse_args()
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


def _run(arguments: argparse.Namespace) -> int:
    try:
        settings = settings_from(arguments)
        logs.configure(settings)
        tune_process()
        status = int(_COMMANDS[arguments.command].run(arguments, settings))
        sys.stdout.flush()  # A report that cannot be written is a failure too.
        return status
    except (SegserveError, OSError) as error:
        print(f"segserve: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
