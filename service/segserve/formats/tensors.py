"""Arrays as .npy files and as JSON, in parts, with no Python for each number."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import orjson
import pybase64

from segserve.imaging.arrays import Array

FLOAT_CHARACTERS = 14  # A list of float32 probabilities averages no more than this.
_BAND = 3 << 16  # This many values make one part. For base64 it must be a multiple of 3.


def _array_text(array: Array) -> bytes:
    return orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)


# orjson gets nothing but arrays of numbers, since it can overrun its buffer on Python's lists
# (CVE-2026-111186 and CVE-2026-120506, unfixed in 3.13.0).
dumps = msgspec.json.Encoder(enc_hook=lambda array: msgspec.Raw(_array_text(array))).encode
loads = msgspec.json.decode


def raw(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def npy(array: Array) -> Iterator[bytes | memoryview]:
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    yield from (file.getvalue(), raw(array))


def id_characters(count: int) -> int:
    return len(str(count - 1)) + 1


def numbers(array: Array) -> Iterator[bytes]:
    """Nested JSON lists, in parts small enough that the event loop gets the GIL in between."""
    step = _BAND // max(1, array[:1].size)
    yield b"["
    for start in range(0, len(array), step or 1):
        if start:
            yield b","
        if step:
            yield _array_text(np.ascontiguousarray(array[start : start + step]))[1:-1]
        else:
            yield from numbers(array[start])
    yield b"]"


def base64(parts: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """A JSON string."""
    yield b'"'
    rest = b""
    for part in parts:
        for start in range(0, len(part), _BAND):
            data = rest + part[start : start + _BAND]
            whole = len(data) - len(data) % 3
            yield pybase64.b64encode(data[:whole])
            rest = data[whole:]
    yield pybase64.b64encode(rest) + b'"'


def items(values: Iterable[Any]) -> Iterator[bytes]:
    """A JSON list, of values that are made one at a time."""
    yield b"["
    for index, value in enumerate(values):
        if index:
            yield b","
        yield from document(value)
    yield b"]"


def records(values: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """A JSON list of many small objects, which may hold arrays."""
    yield b"["
    for index, value in enumerate(values):
        yield b"," * bool(index) + dumps(value)
    yield b"]"


def document(value: Any) -> Iterator[bytes]:
    """JSON. A dict may hold the iterators above, whose parts are passed on as they are."""
    if isinstance(value, Iterator):
        yield from value
    elif isinstance(value, dict) and any(isinstance(v, Iterator | dict) for v in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + dumps(key) + b":"
            yield from document(item)
        yield b"}"
    else:
        yield dumps(value)
