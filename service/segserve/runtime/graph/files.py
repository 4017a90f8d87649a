"""Reading ONNX files, and the weight files that they name."""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto
from onnx.external_data_helper import ExternalDataInfo

from segserve.context import RequestContext
from segserve.errors import ModelError, quoted
from segserve.runtime.graph import lookup, memory
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.weights import (
    Weights,
    is_listed,
    lift_weights,
    location_of,
    set_apart,
    set_data,
    store,
)
from segserve.system.allocator import mapping_large_blocks
from segserve.system.limits import MB

_LFS_POINTER = b"version https://git-lfs"
# These are the numbers of fields in ONNX's protobuf messages.
_GRAPH_FIELD = 7
_METADATA_FIELD = 14
_INTERFACE_FIELDS = (11, 12)
_MOST_HEAD = 20  # A field's number and its length take at most ten bytes each.
_MOST_METADATA = 1 << 24


@mapping_large_blocks()
def read(path: Path) -> Graph:
    """The whole model in memory, external weights included."""
    model = _parse(path, GraphProto.FromString)
    for tensor in filter(location_of, lookup.every_tensor(model)):
        set_data(tensor, _read_external(tensor, path))
    return model


def read_apart(path: Path, context: RequestContext) -> tuple[Graph, Weights]:
    """The graph and its large weights, so that copies of the graph cost little.

    Both stay reserved.
    """
    weights: Weights = {}
    with _reading(path):
        stored = path.stat().st_size
    context.reserve(stored)

    def without_weights(data: bytes) -> GraphProto:
        with context.reserving(2 * len(data)):
            part: GraphProto = GraphProto.FromString(data)
            for tensor in lookup.graph_tensors(part):
                if location_of(tensor):
                    context.reserve(lookup.stored_bytes(tensor))
                    store(tensor, _read_external(tensor, path), weights)
                else:
                    # A list becomes an array of 32 bits or more, then one of its type, then bytes.
                    listed = lookup.stored_bytes(tensor) if is_listed(tensor) else 0
                    with context.reserving(6 * listed):
                        set_apart(tensor, weights)
        return part

    model = _parse(path, without_weights)
    # A function cannot read the graph's weights, so its own stay inside it.
    for tensor in filter(location_of, lookup.function_tensors(model)):
        context.reserve(lookup.stored_bytes(tensor))
        with context.reserving(lookup.stored_bytes(tensor)):
            set_data(tensor, _read_external(tensor, path))
    lift_weights(model.graph)
    context.reserve(memory.graph_copies(model))
    return model, weights


@mapping_large_blocks()
def external_files(path: Path) -> list[str]:
    """The weight files that an ONNX file names."""

    def without_values(data: bytes) -> GraphProto:
        part: GraphProto = GraphProto.FromString(data)
        for tensor in lookup.graph_tensors(part):
            tensor.CopyFrom(TensorProto(external_data=tensor.external_data))
        return part

    tensors = lookup.every_tensor(_parse(path, without_values))
    return sorted(set(filter(None, map(location_of, tensors))))


def weight_file(path: Path, location: str) -> Path:
    """The file that holds external weights of this ONNX file. It may not lead out of the model."""
    leaves = ModelError(
        f"{path.name} has its weights in {quoted(location)}, which is a path or a link that "
        "leaves its folder; copy that file itself beside it"
    )
    # The text is checked first, since Windows logs in to a host that a path names.
    written = PureWindowsPath(location)  # It splits at either slash, and knows drives and hosts.
    if written.anchor or ".." in written.parts:
        raise leaves
    # In a Kubernetes volume and in the hub's cache, both files are links into one other folder.
    homes = path.parent.resolve(), path.resolve().parent
    named = path.parent / location
    file = (named if named.exists() else homes[1] / location).resolve()
    if not any(map(file.is_relative_to, homes)):
        raise leaves
    if not file.is_file():
        raise ModelError(
            f"{path.name} has its weights in {quoted(location)}, which is missing; copy that file "
            "beside it"
        )
    return file


def metadata(path: Path) -> dict[str, str]:
    """The keys and values that an exporter wrote beside the graph, which is not read."""
    model = ModelProto()
    with _reading(path), path.open("rb") as file:
        for number, _, length in _fields_in(file, path.stat().st_size):
            if number == _METADATA_FIELD and length < _MOST_METADATA:
                model.MergeFromString(file.read(length))
    return {entry.key: str(entry.value) for entry in model.metadata_props}


def interface(path: Path) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    """A graph's inputs and outputs, without reading its weights."""
    graph = GraphProto()
    with _reading(path), path.open("rb") as file:
        _refuse_lfs_pointer(file, path.name)
        for number, head, length in _fields_in(file, path.stat().st_size):
            if number != _GRAPH_FIELD:
                continue
            end = file.tell() + length
            file.seek(head, io.SEEK_CUR)
            for inner, _, size in _fields_in(file, end):
                if inner in _INTERFACE_FIELDS and size < _MOST_METADATA:
                    graph.MergeFromString(file.read(size))
    return list(graph.input), list(graph.output)


def _fields_in(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, and the bytes of its head and of all of it. The file is then at its start."""
    while file.tell() < end:
        start = file.tell()
        number, head, length = _field_at(memoryview(file.read(_MOST_HEAD)))
        file.seek(start)
        yield number, head, length
        file.seek(start + length)


def mentions(path: Path, *words: str) -> bool:
    """Whether a file holds all of these words.

    The file is not mapped, since the process would die if it were cut short meanwhile.
    """
    missing = {word.encode() for word in words}
    last = b""
    with path.open("rb") as file:
        for block in iter(partial(file.read, MB), b""):
            joined = last[-max(map(len, words)) :] + block
            missing = {word for word in missing if word not in joined}
            last = block
    return not missing


def copy(path: Path, target: Path) -> None:
    """Copy the file, and the weight files that it names."""
    weights = {name: weight_file(path, name) for name in external_files(path)}
    shutil.copyfile(path, target)
    for name, file in weights.items():
        (target.parent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target.parent / name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, DecodeError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"{path.name} cannot be read as ONNX ({error}); copy it again in full, with any "
            "weight files that belong to it"
        ) from None


def _read_external(tensor: TensorProto, path: Path) -> bytes:
    """Read a tensor from its weight file. onnx's own loader refuses links, which many stores use."""
    with _reading(path):
        place = ExternalDataInfo(tensor)
        with weight_file(path, place.location).open("rb") as file:
            _refuse_lfs_pointer(file, quoted(place.location))
            start = place.offset or 0
            size = file.seek(0, io.SEEK_END)
            length = min(place.length or size - start, lookup.stored_bytes(tensor))
            if start + (place.length or 0) > size or length <= 0 < lookup.stored_bytes(tensor):
                raise ValueError(f"{place.location} is cut short")
            file.seek(start)
            return file.read(length)


def _refuse_lfs_pointer(file: BinaryIO, name: str) -> None:
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise ModelError(f"{name} is a Git LFS pointer, not the model; run git lfs pull")
    file.seek(0)


def _parse(path: Path, parse_part: Callable[[bytes], GraphProto]) -> Graph:
    """The graph is read one node or tensor at a time, so the file is never in memory as a whole.

    protobuf holds the GIL as it parses, so this also lets other threads go on.
    """
    model = ModelProto()
    with _reading(path), path.open("rb") as file:
        size = path.stat().st_size
        if not size:
            raise ModelError(f"{path.name} is empty; copy or convert it again")
        _refuse_lfs_pointer(file, path.name)
        for number, head, length in _fields_in(file, size):
            end = file.tell() + length
            if end > size:
                raise ValueError("it is cut short")
            if number != _GRAPH_FIELD:
                model.MergeFromString(file.read(length))
                continue
            file.seek(head, io.SEEK_CUR)
            for _, _, part in _fields_in(file, end):
                if file.tell() + part > end:
                    raise ValueError("it is cut short")
                model.graph.MergeFrom(parse_part(file.read(part)))
    if not (model.graph.output and model.opset_import):
        raise ModelError(f"{path.name} is cut short or is not ONNX; copy it again in full")
    return model


def _field_at(data: memoryview) -> tuple[int, int, int]:
    """The number of the field with which `data` begins, and where its content starts and ends."""
    key, after_key = _varint(data, 0)
    value, after_value = _varint(data, after_key)
    number, wire_type = divmod(key, 8)
    # A model or a graph holds only numbers, of wire type 0, and fields with a length, of type 2.
    if number == 0 or wire_type not in (0, 2):
        raise ValueError("it holds something else")
    if wire_type == 0:
        return number, after_key, after_value
    return number, after_value, after_value + value


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut short")
