"""Runs `segserve segment` in the test's own process, which is many times quicker."""

import io
from contextlib import redirect_stderr
from functools import cache

from segserve.cli import make_parser
from segserve.cli import segment as command
from segserve.cli.arguments import settings_from
from segserve.errors import SegserveError

_parser = cache(make_parser)


def segment(*arguments, ok=True):
    """Returns what it printed. `ok` is whether it must succeed; None takes either."""
    parsed = _parser().parse_args(["segment", "--threads", "1", *map(str, arguments)])
    with redirect_stderr(io.StringIO()) as said:
        try:
            status = command.run(parsed, settings_from(parsed))
        except (SegserveError, OSError) as error:
            status = 1
            said.write(f"segserve: {error}")
    assert ok is None or (status == 0) == ok, said.getvalue()
    return said.getvalue()
