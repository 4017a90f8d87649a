"""What a graph gave in the trials of earlier loads, so that a later load need not run them again.

Only arrays of numbers are kept, and never a graph: every load makes its edits anew. The key is a
hash of the very bytes that would be run. A graph's bytes cover its large weights, since it names
each by its hash. So no file's name, size or time plays a part.
"""

import hashlib
import json
import math
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from segserve.imaging.arrays import Array
from segserve.runtime.graph.lookup import Graph
from segserve.system import disk_cache

_PACKAGE = Path(__file__).parents[1]
_NUMBERS = "biuf"  # These are NumPy's kinds of booleans, integers and floats.


def key_of_graph(model: Graph, conditions: str) -> bytes:
    """A hash of a graph, of how it is run, and of the software and the processor that run it."""
    switches = sorted(item for item in os.environ.items() if item[0].startswith(("ORT_", "MLAS_")))
    digest = hashlib.sha256(json.dumps([conditions, switches, _environment()]).encode())
    digest.update(model.SerializeToString())
    return digest.digest()


def key_of_run(graph_key: bytes, feed: Mapping[str, Array]) -> bytes:
    digest = hashlib.sha256(graph_key)
    digest.update(json.dumps([list(feed), _forms(list(feed.values()))]).encode())
    for array in feed.values():
        digest.update(np.ascontiguousarray(array).ravel().view(np.uint8).data)
    return digest.digest()


def keep(key: bytes, arrays: list[Array]) -> None:
    """An entry is a line of JSON with the arrays' types and shapes, and then their bytes."""
    are_numbers = all(isinstance(a, np.ndarray) and a.dtype.kind in _NUMBERS for a in arrays)
    if are_numbers and sum(array.nbytes for array in arrays) <= disk_cache.MOST_ENTRY_BYTES:
        values = [np.ascontiguousarray(array).ravel().view(np.uint8).data for array in arrays]
        disk_cache.write(key, b"".join([json.dumps(_forms(arrays)).encode(), b"\n", *values]))


def recall(key: bytes) -> list[Array] | None:
    content = disk_cache.read(key)
    if content is None:
        return None
    start = content.index(b"\n") + 1
    arrays = []
    for dtype, shape in json.loads(content[:start]):
        values = np.frombuffer(content, dtype, math.prod(shape), start)
        arrays.append(values.reshape(shape).copy())
        start += values.nbytes
    return arrays


def _forms(arrays: list[Array]) -> list[tuple[str, tuple[int, ...]]]:
    return [(array.dtype.str, array.shape) for array in arrays]


@cache
def _environment() -> list[object]:
    libraries = [ort.__version__, ort.get_build_info(), onnx.__version__, np.__version__]
    return [_code_hash(), libraries, platform.libc_ver(), _processor()]


def _code_hash() -> str:
    """A checkout's code changes while its version does not, so the files themselves are hashed."""
    digest = hashlib.sha256()
    for path in sorted(map(str, _PACKAGE.rglob("*.py"))):
        with suppress(OSError), open(path, "rb") as file:  # An editor's lock may lead nowhere.
            digest.update(file.read())
    return digest.hexdigest()


def _processor() -> list[str]:
    """The processor's features. Where the system does not list them, the machine's name serves."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return [platform.machine(), line]
    return [platform.machine(), platform.processor(), platform.node()]
