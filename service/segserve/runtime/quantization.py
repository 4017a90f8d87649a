"""int8 copies of a float graph, by onnxruntime's static quantiser, with chosen layers left in float."""

import logging
import math
from collections.abc import Collection, Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import version_converter

from segserve.errors import ModelError
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.graph import files, lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.providers import CPU
from segserve.runtime.trials import Feed, Trials

_LAYERS = ("Conv", "MatMul", "Gemm")
# These lie between layers, and would otherwise each cost a trip through floats.
_BETWEEN = ("Relu", "Clip", "Add", "Concat", "MaxPool", "GlobalAveragePool")
_MOST_GROUPS = 48
_WORK_PER_VALUE = 100  # Taking a value out of int8 and back costs about this many multiplications.


class Quantizer:
    """A graph that has been calibrated once, and can be quantised in several ways."""

    def __init__(self, path: Path, feeds: Iterable[Feed], scratch: Path, trials: Trials) -> None:
        # It takes a second to import, which the other commands need not pay.
        from onnxruntime import quantization

        self._trials = trials
        self._model = _prepared(path, scratch / "float.onnx")
        self.groups = _groups(self._model)
        """Runs of nodes, by name, that are quantised or left in float together."""
        calibrator = quantization.create_calibrator(
            scratch / "float.onnx", [*_LAYERS, *_BETWEEN], str(scratch / "ranges.onnx")
        )
        calibrator.collect_data(_Reader(feeds))
        self._ranges = calibrator.compute_data()

    def by_damage(self, feed: Feed) -> list[int]:
        """The groups, first those that add most to the scores' error for the work that int8 saves."""
        last = next(n.output[0] for n in self._model.graph.node if n.name == self.groups[-1][-1])

        def scores(groups: Collection[int]) -> Array:
            model = self._quantized(groups) if groups else self._model
            # The quantised values of a tensor get a name of their own.
            rounded = f"{last}_DequantizeLinear_Output"
            name = rounded if rounded in lookup.producers(model.graph) else last
            return self._trials.open(ending_at(model, [name]))(feed)[0]

        exact = scores(())
        damage = [np.square(scores([group]) - exact).mean() for group in range(len(self.groups))]
        least_first = np.argsort(damage / self._work(feed))
        return [int(group) for group in reversed(least_first)]

    def _work(self, feed: Feed) -> Array:
        """About how many multiplications each group takes."""
        layers = _layers(self._model)
        gauge = ending_at(self._model, [node.output[0] for node in layers], "Size")
        shapes = {tensor.name: tensor.dims for tensor in self._model.graph.initializer}
        work = {}
        for node, values in zip(layers, self._trials.open(gauge)(feed), strict=True):
            shape = shapes[node.input[1]]
            each = math.prod(shape[1:]) if node.op_type == "Conv" else shape[0]
            work[node.name] = float(values) * (each + _WORK_PER_VALUE)
        return np.array([sum(work.get(name, 0) for name in group) for group in self.groups])

    def write(self, groups: Collection[int], path: Path) -> None:
        onnx.save(self._quantized(groups), path)

    def _quantized(self, groups: Collection[int]) -> Graph:
        from onnxruntime.quantization import QDQQuantizer, QuantType

        model = Graph()
        model.CopyFrom(self._model)
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            # Without VNNI, x86 overflows on weights of 8 whole bits, so a copy would differ there.
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=self._ranges,
            nodes_to_quantize=[name for group in groups for name in self.groups[group]],
            nodes_to_exclude=[],
            op_types_to_quantize=[*_LAYERS, *_BETWEEN],
            extra_options={"MatMulConstBOnly": True},
        )
        logging.disable(logging.WARNING)  # It logs a line for each tensor that it leaves alone.
        try:
            quantizer.quantize_model()
        finally:
            logging.disable(logging.NOTSET)
        quantizer.model.topological_sort()
        result: Graph = quantizer.model.model
        return result


class _Reader:
    """The interface through which the calibrator takes its inputs."""

    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _prepared(path: Path, target: Path) -> Graph:
    """The graph with BatchNorm and constants folded, a name for each node, and known types."""
    model = files.read(path)
    if lookup.is_quantized(model):
        raise ModelError("the model is quantised already; give its float original")
    if any(t.data_type == onnx.TensorProto.FLOAT16 for t in lookup.tensors(model.graph)):
        raise ModelError("the model has float16 weights; give its float32 original")
    if lookup.opset_of(model) < lookup.OPSET:  # Older ones have no scale for each channel.
        try:
            model = version_converter.convert_version(model, lookup.OPSET)
        except RuntimeError as error:
            raise ModelError(f"int8 needs opset 13 ({error}); export it again at that") from None
    options = session.session_options(1, {})
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    session.Session(model.SerializeToString(), options, [CPU.ort_name])
    model = onnx.shape_inference.infer_shapes(files.read(target))
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    onnx.save(model, target)
    return model


def _layers(model: Graph) -> list[onnx.NodeProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [n for n in model.graph.node if n.op_type in _LAYERS and n.input[1] in weights]


def _groups(model: Graph) -> list[list[str]]:
    """The first and the last layer are groups by themselves, since they are often the most sensitive."""
    nodes = [node for node in model.graph.node if node.op_type in (*_LAYERS, *_BETWEEN)]
    names = {node.name for node in _layers(model)}
    layers = [index for index, node in enumerate(nodes) if node.name in names]
    if not layers:
        raise ModelError("the graph has no convolution or linear layer to quantise")
    step = math.ceil(len(layers) / _MOST_GROUPS)
    cuts = sorted({layers[0], *layers[1::step], layers[-1], layers[-1] + 1})
    return [[node.name for node in nodes[start:stop]] for start, stop in pairwise(cuts)]
