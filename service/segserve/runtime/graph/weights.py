"""A graph's large weights, held apart from it so that copies of the graph cost little."""

import hashlib

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import lookup
from segserve.runtime.graph.lookup import Graph

Weights = dict[str, bytes | memoryview]
"""A graph's external data, held in memory, by location.

A location holds the hash of its data, so two graphs with the same bytes have the same weights. The
outcomes of trials are kept on that ground, so only `_set_location` may make one.
"""
_LEAST_APART = 4096  # Smaller tensors stay in the graph, where shape inference can read them.
# Old exporters and converters write these as lists of numbers, and not as bytes.
_LISTED = (
    *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE),
    *(TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64),
)


def split(model: Graph) -> tuple[Graph, Weights]:
    """Take the large weights out of a graph."""
    weights: Weights = {}
    for tensor in lookup.tensors(model.graph):
        set_apart(tensor, weights)
    # A message keeps the memory of the fields that were cleared, and a copy of it does not.
    return ModelProto.FromString(model.SerializeToString()), weights


def set_apart(tensor: TensorProto, weights: Weights) -> None:
    """Move a large tensor's values into `weights`."""
    data = numpy_helper.to_array(tensor).tobytes() if is_listed(tensor) else tensor.raw_data
    if len(data) >= _LEAST_APART:
        _set_location(tensor, data, weights)


def store(tensor: TensorProto, data: bytes, weights: Weights) -> None:
    """Give a tensor its values, which go into `weights` if they are large."""
    if len(data) < _LEAST_APART:
        set_data(tensor, data)
    else:
        _set_location(tensor, data, weights)


def from_array(array: Array, name: str, weights: Weights) -> TensorProto:
    """A tensor with these values, which `weights` shares if they are large. Do not change them."""
    if array.nbytes < _LEAST_APART:
        return numpy_helper.from_array(array, name)
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
    _set_location(tensor, np.ascontiguousarray(array).data.cast("B").toreadonly(), weights)
    return tensor


def is_listed(tensor: TensorProto) -> bool:
    """Whether a large tensor holds its values as a list of numbers."""
    lists = tensor.float_data, tensor.double_data, tensor.int32_data, tensor.int64_data
    return tensor.data_type in _LISTED and max(map(len, lists)) >= _LEAST_APART


def _set_location(tensor: TensorProto, data: bytes | memoryview, weights: Weights) -> None:
    location = f"{len(weights)}-{hashlib.sha256(data).hexdigest()}"
    weights[location] = data
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)


def set_data(tensor: TensorProto, data: bytes) -> None:
    """Put values into the tensor itself."""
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
            set_data(tensor, bytes(weights[location]))


def lift_weights(graph: GraphProto) -> None:
    """Move the large weights of bodies into the main graph, whose names a body can read.

    onnxruntime takes weights from memory only for the main graph.
    """

    def lifted(tensor: TensorProto, name: str) -> NodeProto:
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
