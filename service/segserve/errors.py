"""Every error is a SegserveError. Its message names the cause and the fix; its `code` is stable."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import ValidationError

NO_SCORES = (
    "needs scores, but this model's graph gives only labels; export it again with "
    "--output_op none (up to PaddleSeg 2.6: --without_argmax)"
)


class SegserveError(Exception):
    """The root of every error that segserve raises on purpose.

    Its message names the cause and the fix. A program should test `code`, which is stable.

    >>> try:
    ...     segserve.load("portrait").segment(b"some text")
    ... except segserve.SegserveError as error:
    ...     print(error.code)
    not_an_image
    """

    code = "internal_error"
    retries = 0
    """How many times a command or a Python call starts its work again after this error."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with `args`, which fails where __init__ takes others.
        return _restore, (type(self), self.args), self.__dict__


def _restore(kind: type[SegserveError], args: tuple[Any, ...]) -> SegserveError:
    return kind.__new__(kind, *args)


class SetupError(SegserveError):
    """A setting, an argument or the installation is wrong."""


class ModelError(SegserveError):
    """A model cannot be loaded, or gave an answer that makes no sense."""

    code = "model_failed"


class Malformed(SegserveError):
    """The request body cannot be parsed."""

    code = "malformed_request"


class Unauthorized(SegserveError):
    """The API key is missing or wrong."""

    code = "unauthorized"


class UnknownModel(SegserveError):
    """No model has the name that was asked for."""

    code = "unknown_model"


class StalledUpload(SegserveError):
    """The client stopped sending its body."""

    code = "stalled_upload"


class OverLimit(SegserveError):
    """A request is over one of the limits; `code` says which."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class NotAnImage(SegserveError):
    """The file is in no image format that segserve reads."""

    code = "not_an_image"


class BadOption(SegserveError):
    """An option is unknown, or its value does not suit the model or the output."""

    code = "invalid_option"


class AmbiguousModel(SegserveError):
    """The model's folder leaves open something that decides its results."""

    code = "ambiguous_model"


class DamagedImage(SegserveError):
    """The image file is corrupt or cut short."""

    code = "damaged_image"


class UnsupportedImage(SegserveError):
    """The image is intact, but the model cannot take its bands or samples."""

    code = "unsupported_image"


class UnsupportedSize(SegserveError):
    """The network cannot run an input of this size."""

    code = "unsupported_size"


class Busy(SegserveError):
    """There is no room for the request now; `retry_after` is the wait in seconds."""

    code = "busy"
    retries = 50

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotReady(SegserveError):
    """The model is still loading, or has failed to load."""

    code = "model_not_ready"


class DeadlinePassed(SegserveError):
    """The request was not done within the timeout."""

    code = "deadline_exceeded"


class Cancelled(SegserveError):
    """The process is stopping, or the work's result is no longer wanted."""


class ClientGone(SegserveError):
    """The client disconnected, so there is nobody to answer."""

    code = "client_gone"


def printable(text: str) -> str:
    """Return the text on one line, with control characters and lone surrogates escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(value: object) -> str:
    """Quote a user's value for a message, and keep it short."""
    text = str(value)
    return f'"{printable(text[:80])}{"..." if len(text) > 80 else ""}"'


def suggest(word: object, known: Iterable[str]) -> str:
    """Return the end of a sentence about a misspelt word."""
    names = list(known)
    close = get_close_matches(str(word)[:80], names, n=1)
    if close:
        return f"did you mean {quoted(close[0])}?"
    return f"choose from {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}"


def explain(error: "ValidationError", keys: Iterable[str], noun: str = "key") -> str:
    """Put pydantic's first complaint as one sentence. `keys` are the names that would be valid."""
    problem = error.errors()[0]
    key = problem["loc"][0] if problem["loc"] else ""
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        if len(problem["loc"]) > 1:
            return f"unknown {noun} {quoted(problem['loc'][-1])} under {key}"
        return f"unknown {noun} {quoted(key)}; {suggest(key, keys)}"
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{key} is missing"
    if not key:
        return reason
    given = problem["input"]
    given = ",".join(map(str, given)) if isinstance(given, list | tuple) else given
    return f"{key} cannot be {quoted(given)}: {reason[0].lower()}{reason[1:]}"


def is_out_of_memory(error: Exception) -> bool:
    """A shortage may pass, so it is no fault of a graph or a file. Each library has its own words."""
    words = "allocate memory|available memory|insufficient memory|bad_alloc|out of memory"
    if isinstance(error, SegserveError):
        return False
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))
