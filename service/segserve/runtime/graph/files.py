"""Reading ONNX files, and keeping their weights apart from the graph."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, set_external_data

from segserve.context import RequestContext
from segserve.errors import ModelError, quoted
from segserve.runtime.graph import lookup
from segserve.runtime.graph.lookup import Graph

Weights = dict[str, bytes]
"""A graph's external data, held in memory, by location."""
_LEAST_APART = 4096  # Smaller tensors stay in the graph, where shape inference can read them.
_GRAPH_FIELD, _METADATA_FIELD = 7, 14
_INTERFACE_FIELDS = (11, 12)
_MOST_HEAD, _MOST_METADATA = 20, 1 << 24
# While onnxruntime loads a graph it holds over two copies of the weights, beside ours.
_LOAD_COPIES, _LOAD_NODE_BYTES = 3.4, 24 << 10


def read(path: Path) -> Graph:
    """The whole model in memory, external weights included."""
    model = _parse(path)
    _load_external(model, path)
    return model


def read_apart(path: Path, context: RequestContext) -> tuple[Graph, Weights]:
    """The graph and its large weights, so that copies of the graph cost little.

    This reserves what it takes to open one session on them.
    """
    with _reading(path):
        stored = path.stat().st_size
    with context.reserving(2 * stored):
        model = _parse(path)
    context.reserve(load_bytes(model, stored))
    _load_external(model, path)
    return split(model)


def split(model: Graph) -> tuple[Graph, Weights]:
    """Take the large weights out of a graph."""
    weights: Weights = {}
    for tensor in lookup.tensors(model.graph):
        set_apart(tensor, weights)
    # A message keeps the memory of the fields that were cleared, and a copy of it does not.
    return ModelProto.FromString(model.SerializeToString()), weights


def load_bytes(model: Graph, stored: int = 0) -> int:
    """The peak of opening one session. The file's size also covers weights inside subgraphs."""
    weights = max(stored, lookup.weight_bytes(model))
    return int(_LOAD_COPIES * weights) + _LOAD_NODE_BYTES * len(model.graph.node)


def set_apart(tensor: TensorProto, weights: Weights) -> None:
    """Move a large tensor's values into `weights`."""
    if len(tensor.float_data) >= _LEAST_APART:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    if len(data := tensor.raw_data) >= _LEAST_APART:
        weights[location := f"weight{len(weights)}"] = data
        set_external_data(tensor, location)
        tensor.ClearField("raw_data")


def location_of(tensor: TensorProto) -> str | None:
    """The external file that holds a tensor's values, if one does."""
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), None)


def embed(model: Graph, weights: Weights) -> None:
    """Put the weights back into the graph."""
    for tensor in lookup.tensors(model.graph):
        if location := location_of(tensor):
            tensor.raw_data = weights[location]
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def external_files(path: Path) -> list[str]:
    """The weight files that an ONNX file names."""
    return _locations(_parse(path))


def _locations(model: Graph) -> list[str]:
    return sorted(set(filter(None, map(location_of, _every_tensor(model)))))


def _every_tensor(model: Graph) -> Iterator[TensorProto]:
    """The weights inside functions, and inside If and Loop bodies, too."""
    yield from model.graph.initializer
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        for item in nodes.pop().attribute:
            yield from [item.t] if item.HasField("t") else ()
            for body in (item.g, *item.graphs):
                yield from body.initializer
                nodes += body.node


def weight_file(path: Path, location: str) -> Path:
    """The file that holds external weights of this ONNX file. It may not lead out of the model."""
    # In a Kubernetes volume and in the hub's cache, both files are links into one other folder.
    homes = path.parent.resolve(), path.resolve().parent
    named = path.parent / location
    file = (named if named.exists() else homes[1] / location).resolve()
    inside = any(map(file.is_relative_to, homes)) and not Path(location).is_absolute()
    if not inside or ".." in Path(location).parts:
        raise ModelError(
            f"{path.name} has its weights in {quoted(location)}, which is a path or a link that "
            "leaves its folder; copy that file itself beside it"
        )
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
    graph = onnx.GraphProto()
    with _reading(path), path.open("rb") as file:
        for number, head, length in _fields_in(file, path.stat().st_size):
            end = file.seek(head, io.SEEK_CUR) + length - head
            for inner, _, size in _fields_in(file, end) if number == _GRAPH_FIELD else ():
                if inner in _INTERFACE_FIELDS and size < _MOST_METADATA:
                    graph.MergeFromString(file.read(size))
    return list(graph.input), list(graph.output)


def _fields_in(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number, and the bytes of its head and of all of it. The file is then at its start."""
    while (start := file.tell()) < end:
        field = _field_at(memoryview(file.read(_MOST_HEAD)), 0)
        file.seek(start)
        yield field
        file.seek(start + field[2])


def mentions(path: Path, *words: str) -> bool:
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        return all(data.find(word.encode()) >= 0 for word in words)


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


def _load_external(model: Graph, path: Path) -> None:
    """onnx's own loader refuses every link, which is what many stores are made of."""
    for tensor in filter(location_of, _every_tensor(model)):
        with _reading(path):
            place = ExternalDataInfo(tensor)
            with weight_file(path, place.location).open("rb") as file:
                start, size = place.offset or 0, file.seek(0, io.SEEK_END)
                if start + (place.length or 0) > size:
                    raise ValueError(f"{place.location} is cut short")
                file.seek(start)
                tensor.raw_data = file.read(place.length or -1)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _parse(path: Path) -> Graph:
    """protobuf holds the GIL as it parses, so it gets one tensor at a time and probes go on."""
    model = ModelProto()
    with _reading(path):
        data = path.read_bytes()
        if not data:
            raise ModelError(f"{path.name} is empty; copy or convert it again")
        if data.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path.name} is a Git LFS pointer, not the model; run git lfs pull")
        for number, field, content in _fields(memoryview(data)):
            if number == _GRAPH_FIELD:
                for _, part, _ in _fields(content):
                    model.graph.MergeFromString(bytes(part))
            else:
                model.MergeFromString(bytes(field))
    if not (model.graph.output and model.opset_import):
        raise ModelError(f"{path.name} is cut short or is not ONNX; copy it again in full")
    return model


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its bytes and its content."""
    start = 0
    while start < len(message):
        number, content, end = _field_at(message, start)
        if end > len(message):
            raise ValueError("it is cut short")
        yield number, message[start:end], message[content:end]
        start = end


def _field_at(data: memoryview, start: int) -> tuple[int, int, int]:
    """A field's number, and where its content starts and ends."""
    key, content = _varint(data, start)
    value, end = _varint(data, content)
    # A model or a graph holds only numbers, of wire type 0, and fields with a length, of type 2.
    if not key >> 3 or key & 7 not in (0, 2):
        raise ValueError("it holds something else")
    return (key >> 3, end, end + value) if key & 7 else (key >> 3, content, end)


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut short")
