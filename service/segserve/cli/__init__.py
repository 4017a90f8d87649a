"""The command line: one file for each command. Results go to stdout, and all else to stderr."""

import argparse
import sys
from importlib.metadata import version

from segserve import logs
from segserve.cli import add, aipp, evaluate, export, inspect, segment, serve
from segserve.cli.arguments import add_settings, settings_from
from segserve.errors import SegserveError, printable
from segserve.system.allocator import tune_process

_COMMANDS = {
    "serve": serve,
    "segment": segment,
    "eval": evaluate,
    "add": add,
    "inspect": inspect,
    "export": export,
    "aipp": aipp,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("segserve", description="PaddleSeg's own mask, over HTTP.")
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


def main() -> int:
    arguments = make_parser().parse_args()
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
