"""The command line: one file for each command. Results go to stdout, and all else to stderr.

This file imports no library. A command's file, and all that it needs, is imported once it is chosen.
"""

import atexit
import gc
import io
import os
import sys
from argparse import Action, ArgumentParser
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module

# Each command's file in this package, and its help.
_COMMANDS = {
    "serve": ("serve", "Serve a store of models over HTTP."),
    "segment": ("segment", "Segment files and folders, with no server."),
    "eval": (
        "evaluate",
        "Score a model against true masks: mIoU, per-class IoU, accuracy and Dice; or COCO's mask AP.",
    ),
    "add": ("add", "Put a model into a store, converting it if need be."),
    "inspect": ("inspect", "Show what a graph is, and how it will be served."),
    "check": (
        "check",
        "Compare a model as it is served with its network as exported, or with your framework's masks.",
    ),
    "export": ("export", "Write a copy of a model with another head or tail. It needs no Paddle."),
    "quantize": (
        "quantize",
        "Write an int8 copy of a model, if it keeps the masks and is faster on this machine.",
    ),
    "aipp": (
        "aipp",
        "Print the Ascend AIPP config for a model, with its atc command as a comment.",
    ),
}


class _PrintVersion(Action):
    """Looks the version up only when it is asked for."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"segserve {version('segserve')}")
        parser.exit()


def make_parser(with_flags: Collection[str] = _COMMANDS) -> ArgumentParser:
    """Every command is listed, and those in `with_flags` are imported and can be parsed."""
    parser = ArgumentParser("segserve", description="A model's own mask, over HTTP.")
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (file, text) in _COMMANDS.items():
        # An abbreviation that works today would break when a later flag shares its start.
        own = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name in with_flags:
            from segserve.cli.arguments import add_flags

            add_flags(own, import_module(f"segserve.cli.{file}"), server=name == "serve")
    return parser


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # NumPy and OpenCV would each start a pool of threads that we never use, and pydantic would
    # search every installed package for plugins.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    chosen = [word for word in sys.argv[1:] if word in _COMMANDS][:1]
    # What imports create lives until the exit, so the collector need never search it for garbage.
    gc.disable()
    arguments = make_parser(chosen).parse_args()
    from segserve.cli.running import run_command

    gc.freeze()
    gc.enable()
    return run_command(arguments)


def program() -> int:
    """`main`, for a process that does nothing after it."""
    status = main()
    atexit.register(_exit_without_teardown, status)
    return status


def _exit_without_teardown(status: int) -> None:
    """Python has joined its threads. Freeing each module and model would only delay the exit."""
    atexit.unregister(_exit_without_teardown)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        # A stream may be closed or absent. A report that was not written has set the status.
        with suppress(Exception):
            stream.flush()
    os._exit(status)
