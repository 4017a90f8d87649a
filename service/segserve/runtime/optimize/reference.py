"""Runs of the original graph, which give the shapes of its tensors and the results to match."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime import session
from segserve.runtime.graph import lookup, shapes
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.verify import Tolerance, require_same
from segserve.runtime.graph.weights import Weights
from segserve.runtime.input_spec import InputSpec
from segserve.runtime.providers import CPU
from segserve.runtime.trials import Feed, Trials

# onnxruntime's Sigmoid is approximate, which shows where all scores are near 0.
_TOLERANCE = Tolerance(relative=1e-4, absolute=3e-6, agreement=0.9995)
ASSUMED_SIZE = Size(512, 512)
# The second trial is larger by the first of these that runs. Some networks need multiples.
_INCREMENTS = (Size(37, 21), Size(32, 32), Size(128, 128))
# A count of windows can be the same in both trials, so shapes are also inferred at this many times
# the size. No graph is run at that size.
_FAR_LARGER = 16
# Any other operator gives the type of its first input. onnx's schemas would say so too, but
# loading them takes more memory than a small model does.
_OTHER_TYPE = re.compile(
    "Arg.*|CastLike|Equal|EyeLike|Greater.*|Is.*|Less.*|Multinomial|Non.*|Optional|Shape|Size"
    "|.*QuantizeLinear|.*Sequence.*|Bernoulli|Random.*|Scan"
)
_TWO_OF_A_TYPE = ("Add", "Concat", "Conv", "MatMul", "Mul", "Where")


@dataclass(frozen=True)
class TensorShape:
    """A tensor's shape. `height` and `width` are estimates for the usual input size."""

    dims: tuple[int | None, ...] = ()
    """None stands for an axis whose length depends on the input size."""
    height: int = 0
    width: int = 0

    @property
    def channels(self) -> int:
        """The channels of an NCHW image, and 0 for any other tensor."""
        return (self.dims[1] or 0) if len(self.dims) == 4 else 0

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def with_channels(self, channels: int) -> "TensorShape":
        return replace(self, dims=(self.dims[0], channels, *self.dims[2:])) if self.dims else self


@dataclass(frozen=True)
class ReferenceRun:
    """One run of the original graph."""

    size: Size
    outputs: list[Array]
    dims: dict[str, list[int]]


class ReferenceTrials:
    """The original graph, run at one size if that is fixed and otherwise at two, on first use."""

    def __init__(self, graph: ImageGraph, usual: Size | None) -> None:
        self._model = graph.model
        self._input = graph.input
        self._first_size = graph.trial_size
        self.trials = replace(graph.trials, is_optional=True)
        self._usual = self._input.fitted(usual or ASSUMED_SIZE)
        self.fixed_size = all(self._input.fixed)
        self._finished: list[ReferenceRun] = []
        self._large_dims: dict[str, list[int]] = {}

    def shape(self, name: str) -> TensorShape:
        """The shape of a float32 tensor. Any other tensor has a shape without axes."""
        first, last = (self._runs[i].dims.get(name, []) for i in (0, -1))
        if len(first) != len(last):
            return TensorShape()
        large = self._large_dims.get(name, [])
        if len(large) != len(first):
            large = first
        dims = tuple(a if a == b == c else None for a, b, c in zip(first, last, large, strict=True))
        if len(dims) != 4:
            return TensorShape(dims)
        height = dims[2] or max(1, round(first[2] * self._usual.height / self._first_size.height))
        width = dims[3] or max(1, round(first[3] * self._usual.width / self._first_size.width))
        return TensorShape(dims, height, width)

    def check(self, model: ModelProto, weights: Weights) -> None:
        """Raise ModelError unless `model` gives the original's results."""
        trials = replace(self.trials, weights=weights)
        sizes = [run.size for run in self._runs]

        def compare() -> list[Array]:
            results = _run_as_served(model, trials, [test_feed(self._input, s) for s in sizes])
            for run, outputs in zip(self._runs, results, strict=True):
                for ours, theirs in zip(outputs, run.outputs, strict=True):
                    require_same(ours, theirs, _TOLERANCE)
            return []

        # A difference raises, so only that these very graphs agreed can be remembered.
        original = hashlib.sha256(self._model.SerializeToString()).hexdigest()
        trials.remembered(model, f"equals {original} for {self._input} at {sizes}", compare)

    @property
    def _runs(self) -> list[ReferenceRun]:
        # A run may wait for memory, and on Python 3.11 a cached_property would meanwhile hold a
        # lock that every other load needs.
        if not self._finished:
            self._finished = self._run_original()
        return self._finished

    def _run_original(self) -> list[ReferenceRun]:
        names = _float_tensors(self._model)
        count = len(self._model.graph.output)
        editor = Editor(self._model)
        sides = [editor.add("Shape", name) for name in names]
        run = self.trials.open(editor.to_model([*editor.outputs, *sides]))

        def trial(size: Size) -> ReferenceRun:
            results = run(test_feed(self._input, size))
            dims = {name: r.tolist() for name, r in zip(names, results[count:], strict=True)}
            return ReferenceRun(size, results[:count], dims)

        runs = [trial(self._first_size)]
        if self.fixed_size:
            return runs
        width, height = self._first_size
        self._large_dims = self._infer(names, Size(_FAR_LARGER * width, _FAR_LARGER * height))
        for step in _INCREMENTS:
            try:
                size = self._input.fitted(Size(width + step.width, height + step.height))
                return [*runs, trial(size)]
            except ModelError:
                continue
        return runs

    def _infer(self, names: list[str], size: Size) -> dict[str, list[int]]:
        """The tensors' shapes at this size. One that only a run can tell has no axes."""
        spec = replace(self._input, fixed=self._input.fitted(size))
        blank = np.broadcast_to(np.zeros((), spec.dtype), [side or 1 for side in spec.shape])

        def infer() -> list[Array]:
            known = shapes.of_tensors(self._model, {spec.name: shapes.Tensor.like(blank)})
            return [np.array(known[name].shape if name in known else (), int) for name in names]

        found = self.trials.remembered(self._model, f"shapes for {spec}", infer)
        return {name: dims.tolist() for name, dims in zip(names, found, strict=True)}


def test_feed(spec: InputSpec, size: Size) -> Feed:
    tensor = spec.tensor(spec.test_image(size), Affine.of((), spec.channels))
    return {spec.name: tensor if spec.takes_pixels else tensor / 127.5 - 1}


def _run_as_served(model: ModelProto, trials: Trials, feeds: list[Feed]) -> list[list[Array]]:
    """Run with onnxruntime's own optimisations, since the rewrites are written to trigger them."""
    context = trials.context
    needs = trials.session_bytes(model)
    run_bytes = max(trials.run_bytes(model, feed, as_served=True) for feed in feeds)
    with trials.reserving(max(needs.peak, needs.kept + run_bytes)):
        served = session.open_session(model.SerializeToString(), trials.weights, CPU, {}, 1)
        # Blocks of these sizes would be of no use to requests, so the arena gives them back.
        runs = [partial(session.run, served, feed, context, shrink=True) for feed in feeds]
        return [
            trials.counted([output.copy() for output in context.call_within(trials.timeout, run)])
            for run in runs
        ]


def _float_tensors(model: ModelProto) -> list[str]:
    """The tensors that are certainly float32, leaving out those next to a DequantizeLinear."""
    graph = model.graph
    names = [v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.FLOAT]
    floats = {*names, *(t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT)}
    quantised: set[str] = set()
    for node in graph.node:
        op = node.op_type
        if op == "Constant":
            if node.attribute[0].t.data_type == TensorProto.FLOAT:
                floats.update(node.output)
        elif op == "DequantizeLinear":
            quantised.update(node.output)
        elif node.domain in ("", "ai.onnx") and not _OTHER_TYPE.fullmatch(op):
            typed_like = node.input[: 2 if op in _TWO_OF_A_TYPE else 1]
            target = lookup.attribute(node, "to", None)
            is_float = target == TensorProto.FLOAT if target else floats.intersection(typed_like)
            if is_float and quantised.isdisjoint(node.input):
                outputs = node.output if op == "Split" else node.output[:1]
                floats.update(outputs)
                names += outputs
    return names
