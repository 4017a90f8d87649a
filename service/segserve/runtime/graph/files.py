"""Reading ONNX files, and keeping their weights apart from the graph."""

import hashlib
import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from segserve.context import RequestContext
from segserve.errors import ModelError, quoted
from segserve.imaging.arrays import Array
from segserve.runtime.graph import lookup, memory
from segserve.runtime.graph.lookup import Graph
from segserve.system.allocator import mapping_large_blocks
from segserve.system.limits import MB

Weights = dict[str, bytes | memoryview]
"""A graph's external data, held in memory, by location.

A location holds the hash of its data, so two graphs with the same bytes have the same weights. The
outcomes of trials are kept on that ground, so only `_set_location` may make one.
"""
_LEAST_APART = 4096  # Smaller tensors stay in the graph, where shape inference can read them.
_LFS_POINTER = b"version https://git-lfs"
# These are the numbers of fields in ONNX's protobuf messages.
_GRAPH_FIELD = 7
_METADATA_FIELD = 14
_INTERFACE_FIELDS = (11, 12)
_MOST_HEAD = 20  # A field's number and its length take at most ten bytes each.
_MOST_METADATA = 1 << 24
# Old exporters and converters write these as lists of numbers, and not as bytes.
_LISTED = (
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64),
)


@mapping_large_blocks()
def read(path: Path) -> Graph:
    """The whole model in memory, external weights included."""
    model = _parse(path, GraphProto.FromString)
    for tensor in filter(location_of, lookup.every_tensor(model)):
        _set_data(tensor, _read_external(tensor, path))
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
                    _take_from_file(tensor, path, weights, context)
                else:
                    # A list becomes an array of 32 bits or more, then one of its type, then bytes.
                    listed = lookup.stored_bytes(tensor) if _is_listed(tensor) else 0
                    with context.reserving(6 * listed):
                        set_apart(tensor, weights)
        return part

    model = _parse(path, without_weights)
    # A function cannot read the graph's weights, so its own stay inside it.
    for tensor in filter(location_of, lookup.function_tensors(model)):
        context.reserve(lookup.stored_bytes(tensor))
        with context.reserving(lookup.stored_bytes(tensor)):
            _set_data(tensor, _read_external(tensor, path))
    _lift_weights(model.graph)
    context.reserve(memory.graph_copies(model))
    return model, weights


def _take_from_file(
    tensor: TensorProto, path: Path, weights: Weights, context: RequestContext
) -> None:
    context.reserve(lookup.stored_bytes(tensor))
    data = _read_external(tensor, path)
    if len(data) < _LEAST_APART:
        _set_data(tensor, data)
    else:
        _set_location(tensor, data, weights)


def _lift_weights(graph: GraphProto) -> None:
    """Move the large weights of bodies into the main graph, whose names a body can read.

    onnxruntime takes weights from memory only for the main graph.
    """

    def lifted(tensor: TensorProto, name: str) -> onnx.NodeProto:
        outer = graph.initializer.add()
        outer.CopyFrom(tensor)
        outer.name = f"segserve.{location_of(tensor)}"
        return helper.make_node("Identity", [outer.name], [name])

    for body in list(lookup.bodies(graph.node)):
        for node in body.node:
            if node.op_type == "Constant" and node.attribute and location_of(node.attribute[0].t):
                node.CopyFrom(lifted(node.attribute[0].t, node.output[0]))
        for tensor in list(filter(location_of, body.initializer)):
            body.node.insert(0, lifted(tensor, tensor.name))
            for value in [value for value in body.input if value.name == tensor.name]:
                body.input.remove(value)  # Old graphs list their weights among the inputs.
            body.initializer.remove(tensor)


def split(model: Graph) -> tuple[Graph, Weights]:
    """Take the large weights out of a graph."""
    weights: Weights = {}
    for tensor in lookup.tensors(model.graph):
        set_apart(tensor, weights)
    # A message keeps the memory of the fields that were cleared, and a copy of it does not.
    return ModelProto.FromString(model.SerializeToString()), weights


def set_apart(tensor: TensorProto, weights: Weights) -> None:
    """Move a large tensor's values into `weights`."""
    data = numpy_helper.to_array(tensor).tobytes() if _is_listed(tensor) else tensor.raw_data
    if len(data) >= _LEAST_APART:
        _set_location(tensor, data, weights)


def from_array(array: Array, name: str, weights: Weights) -> TensorProto:
    """A tensor with these values, which `weights` shares if they are large. Do not change them."""
    if array.nbytes < _LEAST_APART:
        return numpy_helper.from_array(array, name)
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
    _set_location(tensor, np.ascontiguousarray(array).data.cast("B").toreadonly(), weights)
    return tensor


def _is_listed(tensor: TensorProto) -> bool:
    lists = tensor.float_data, tensor.double_data, tensor.int32_data, tensor.int64_data
    return tensor.data_type in _LISTED and max(map(len, lists)) >= _LEAST_APART


def _set_location(tensor: TensorProto, data: bytes | memoryview, weights: Weights) -> None:
    location = f"{len(weights)}-{hashlib.sha256(data).hexdigest()}"
    weights[location] = data
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)


def _set_data(tensor: TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def location_of(tensor: TensorProto) -> str | None:
    """The external file that holds a tensor's values, if one does."""
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), None)


def embed(model: Graph, weights: Weights) -> None:
    """Put the weights back into the graph."""
    for tensor in lookup.tensors(model.graph):
        location = location_of(tensor)
        if location:
            _set_data(tensor, bytes(weights[location]))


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
