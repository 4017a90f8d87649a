"""Parses forms, JSON and base64. All of this runs off the event loop."""

import re
from typing import Any, TypeVar

import pybase64
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from python_multipart import FormParser
from python_multipart.multipart import Field, File

from segserve.api.problems import InvalidBody
from segserve.context import RequestContext
from segserve.errors import BadOption, Malformed, NotAnImage
from segserve.system.limits import MB

_MOST_PARTS = 100
_MOST_VALUES = 100_000
_BLANKS = dict.fromkeys(b" \t\r\n")
M = TypeVar("M", bound=BaseModel)
# How the texts begin that clients send in an image's place. No image format begins like any of them.
_TEXTS = {
    "JSON": re.compile(rb'(\xef\xbb\xbf)?\s*[{\[]\s*["{]'),
    "a data URL": re.compile(rb'\s*"?data:[\w/+.-]*[;,]', re.IGNORECASE),
    "a URL, which this server does not fetch": re.compile(rb"\s*https?://", re.IGNORECASE),
    "base64": re.compile(rb"\s*(b?[\"'])?[\w+/-]{48}"),
    "a URL-encoded form": re.compile(rb"[a-z_]{3,20}="),
    "a multipart form without its Content-Type": re.compile(rb"--[ -~]+\r\n(?i:content-)"),
    "a file's name, not its content": re.compile(rb"[ -~]+\.[A-Za-z]\w{1,3}\Z"),
}


def image_file(data: bytes, subject: str, fix: str) -> bytes:
    """Return what should be an image file, unless it is text that stands for one."""
    for kind, start in _TEXTS.items():
        if start.match(data[:256]):
            raise NotAnImage(f"{subject} is {kind}; send the image file's own bytes, or {fix}")
    return data


def form_parts(
    body: bytes, boundary: bytes | None, context: RequestContext
) -> list[tuple[str, bytes]]:
    parts: list[tuple[str, bytes]] = []

    def keep(part: Field | File) -> None:
        if len(parts) == _MOST_PARTS:
            raise ValueError(f"it has over {_MOST_PARTS} fields")
        if isinstance(part, File):
            with part.file_object as file:  # The parser would keep it open until a collection.
                file.seek(0)
                value: bytes | None = file.read()
        else:
            value = part.value
        parts.append(((part.field_name or b"").decode(errors="replace"), value or b""))

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser("multipart/form-data", keep, keep, boundary=boundary, config=in_memory)
        # Bytes that keep looking like a boundary are parsed slowly, one at a time.
        for start in range(0, len(body), MB):
            context.check_cancelled()
            parser.write(body[start : start + MB])
        parser.finalize()
    except ValueError as error:
        raise Malformed(
            f"the multipart body cannot be read ({str(error)[:200]}); let your HTTP client write "
            "the form and its Content-Type"
        ) from None
    # Rebind, so that the parser's reference cycle does not keep the upload alive.
    found = parts
    parts = []
    return found


def wide_text_bytes(body: bytes) -> int:
    """The further memory that a JSON body needs if it is not ASCII: Python may widen its text."""
    is_json = body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return 6 * len(body) if is_json and (b"\\u" in body or not body.isascii()) else 0


def json_object(body: bytes) -> dict[str, Any]:
    # A parsed list takes twenty times its size in text, and no valid request has a long one.
    if len(body) > _MOST_VALUES and sum(map(body.count, b",[")) > _MOST_VALUES:
        raise Malformed(
            "the JSON has too many values; send an image file in base64, not its pixels"
        )
    try:
        content = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings=False)
    except ValueError as error:
        raise Malformed(f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise Malformed("the JSON body must be an object")
    return content


def validated(shape: type[M], content: dict[str, Any]) -> M:
    try:
        return shape.model_validate(content)
    except ValidationError as error:
        raise InvalidBody(error) from None


def from_base64(text: str, what: str = "the image") -> bytes:
    """Decode base64, which may have line breaks and a data URL's prefix."""
    start = text[:256].lstrip().lower()
    if start.startswith(("http://", "https://")):
        raise BadOption("this server fetches no URLs; download the image and send it in base64")
    if start.startswith("data:"):
        text = text.partition(",")[2]
    try:
        # Beyond ASCII, translate would hold the GIL for seconds, and the text is no base64 anyway.
        wrapped = text.isascii() and any(chr(blank) in text for blank in _BLANKS)
        return pybase64.b64decode(text.translate(_BLANKS) if wrapped else text, validate=True)
    except ValueError as error:
        raise Malformed(f"{what} is not valid base64 ({error}); encode the whole file") from None
