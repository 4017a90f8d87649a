"""What can go wrong. Each message names the cause and the cure; each `code` is stable."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError

NO_SCORES = (
    "needs scores, but this model's graph gives only labels; export it again with "
    "--output_op none (up to PaddleSeg 2.6: --without_argmax)"
)


class SegserveError(Exception):
    """The root of every error that segserve raises on purpose."""

    code = "internal_error"


class SetupError(SegserveError):
    """A setting, an argument or the installation is wrong."""


class ModelError(SegserveError):
    """A model cannot be loaded, or gave an answer that makes no sense."""

    code = "model_failed"


class Malformed(SegserveError):
    code = "malformed_request"


class UnknownModel(SegserveError):
    code = "unknown_model"


class StalledUpload(SegserveError):
    code = "stalled_upload"


class OverLimit(SegserveError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class NotAnImage(SegserveError):
    code = "not_an_image"


class BadOption(SegserveError):
    code = "invalid_option"


class DamagedImage(SegserveError):
    code = "damaged_image"


class UnsupportedImage(SegserveError):
    code = "unsupported_image"


class UnsupportedSize(SegserveError):
    code = "unsupported_size"


class Busy(SegserveError):
    code = "busy"

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotReady(SegserveError):
    code = "model_not_ready"


class DeadlinePassed(SegserveError):
    code = "deadline_exceeded"


class ClientGone(SegserveError):
    code = "client_gone"


def printable(text: str) -> str:
    """On one line, with nothing that a terminal or an encoder would act on."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def quoted(value: object) -> str:
    """A user's value, kept short, for a message."""
    text = str(value)
    return f'"{printable(text[:80])}{"..." if len(text) > 80 else ""}"'


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a sentence about a misspelt word."""
    names = list(known)
    if close := get_close_matches(str(word)[:80], names, n=1):
        return f"did you mean {quoted(close[0])}?"
    return f"choose from {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}"


def explain(error: ValidationError, keys: Iterable[str], noun: str = "key") -> str:
    """Pydantic's first complaint as one sentence. `keys` are the names that would be valid."""
    problem = error.errors()[0]
    key = problem["loc"][0] if problem["loc"] else ""
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return f"unknown {noun} {quoted(key)}; {suggest(key, keys)}"
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{key} is missing"
    if not key:
        return reason
    return f"{key} cannot be {quoted(problem['input'])}: {reason[0].lower()}{reason[1:]}"
