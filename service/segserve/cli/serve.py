"""Serve a store of models over HTTP."""

import os
from argparse import ArgumentParser, Namespace

from segserve.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("STORE", nargs="?", help="else ./model_store, else the built-in model")


def run(arguments: Namespace, settings: Settings) -> int:
    from segserve.api import server, workers  # The other commands start sooner without these.

    # Otherwise an upload's CRS could make PROJ download a datum grid, which stalls every request.
    os.environ["PROJ_NETWORK"] = "OFF"
    (workers if settings.workers > 1 else server).serve(settings)
    return 0
