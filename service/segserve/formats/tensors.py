"""Arrays as .npy files and as JSON, with no Python for each number."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import pybase64

from segserve.imaging.arrays import Array

FLOAT_CHARACTERS = 14  # A list of float32 probabilities averages no more than this.
_BAND = 1 << 20


def npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    return b"".join([file.getvalue(), array.data])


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
            part = np.ascontiguousarray(array[start : start + step])
            yield orjson.dumps(part, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        else:
            yield from numbers(array[start])
    yield b"]"


def base64(data: bytes | Array) -> Iterator[bytes]:
    """A JSON string."""
    yield b'"'
    yield pybase64.b64encode(
        data if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data
    )
    yield b'"'


def document(value: Any) -> bytes:
    """JSON, where `value` may hold the iterators above. Their text is copied only once."""
    return b"".join(_parts(value))


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Iterator):
        yield from value
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + orjson.dumps(key) + b":"
            yield from _parts(item)
        yield b"}"
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _parts(item)
        yield b"]"
    else:
        yield orjson.dumps(value)
