"""The command line: one file for each command. Results go to stdout, and all else to stderr."""

import argparse
import os
import sys
import threading
from contextlib import suppress
from importlib.metadata import version

from segserve import logs
from segserve.cli import add, aipp, check, evaluate, export, inspect, quantize, segment, serve
from segserve.cli.arguments import add_settings, settings_from
from segserve.errors import SegserveError, printable
from segserve.system.allocator import tune_process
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


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("segserve", description="A model's own mask, over HTTP.")
    parser.add_argument("--version", action="version", version=f"segserve {version('segserve')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would break when a later flag shares its start.
        own = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.configure(own)
        add_settings(own, server=module is serve)
    return parser


def _with_joined_range(words: list[str]) -> list[str]:
    """argparse would take the -1,1 of `--range -1,1` for a flag."""
    if "--range" not in words[:-1]:
        return words
    place = words.index("--range")
    return [*words[:place], f"--range={words[place + 1]}", *words[place + 2 :]]


def main() -> int:
    arguments = make_parser().parse_args(_with_joined_range(sys.argv[1:]))
    status = 1
    try:
        with exiting_on_signals():
            status = _run(arguments)
        return status
    finally:
        # An operator that never returns cannot be interrupted, and Python would wait for its thread.
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        last_resort.daemon = True
        with suppress(RuntimeError, OSError):
            sys.stdout.flush()
            last_resort.start()


def _run(arguments: argparse.Namespace) -> int:
    try:
        settings = settings_from(arguments)
        logs.configure(settings)
        tune_process()
        return int(_COMMANDS[arguments.command].run(arguments, settings))
    except (SegserveError, OSError) as error:
        print(f"segserve: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
