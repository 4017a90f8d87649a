"""`--files-from`: a list of inputs, one on each line, read a line at a time."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from segserve.errors import SetupError

STDIN = "-"
_LONGEST_LINE = 40_000  # No system has paths this long.


def paths_listed_in(name: str) -> Iterator[Path]:
    """A relative path starts from the working folder, as it does on the command line."""
    shown = "the list on stdin" if name == STDIN else name
    is_empty = True
    try:
        for line in _lines(name):
            if "\0" in line or len(line) >= _LONGEST_LINE:
                raise SetupError(
                    f"{shown} is not text with one path on each line; save it as UTF-8, and "
                    "leave out any -print0"
                )
            path = _path_in(line.removesuffix("\n"))
            if path:
                is_empty = False
                yield Path(path)
    except OSError as error:
        raise SetupError(f"cannot read {shown} for --files-from: {error.strerror}") from None
    if is_empty:
        raise SetupError(f"{shown} names no files; give one path on each line")


def _lines(name: str) -> Iterator[str]:
    is_stdin = name == STDIN
    with open(sys.stdin.fileno() if is_stdin else name, "rb", closefd=not is_stdin) as file:
        # PowerShell's > writes UTF-16.
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = io.TextIOWrapper(file, "utf-16", "replace")
        else:
            text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        yield from iter(lambda: text.readline(_LONGEST_LINE), "")


def _path_in(line: str) -> str:
    """Editors add spaces, and Windows' "Copy as path" adds quotes. A name may also have its own."""
    tidy = line.strip(" \t\ufeff")
    if tidy.startswith('"') and tidy.endswith('"'):
        tidy = tidy[1:-1]
    if tidy and tidy != line and os.path.lexists(_as_file_name(line)):
        return _as_file_name(line)
    return _as_file_name(tidy)


def _as_file_name(text: str) -> str:
    """A name keeps its bytes, whatever the locale, and even if they are not UTF-8."""
    raw = text.encode("utf-8", "surrogateescape")
    if sys.platform == "win32":
        try:
            return raw.decode("utf-8")
        except UnicodeDecodeError:  # cmd.exe writes its lists in this code page.
            return raw.decode("oem", "replace")
    return raw.decode(sys.getfilesystemencoding(), "surrogateescape")
