"""RobustVideoMatting's graph: how it is recognised, what memory it needs, and one frame's run."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from segserve.context import RequestContext
from segserve.errors import ModelError, UnsupportedSize
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime import footprint
from segserve.runtime.failures import RunError
from segserve.runtime.graph import files, lookup
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.verify import finite
from segserve.runtime.input_spec import InputSpec
from segserve.runtime.network import Example, Examples, open_network
from segserve.runtime.providers import ProviderConfig
from segserve.runtime.session import Feed
from segserve.runtime.trials import Trials

STATES = ("r1i", "r2i", "r3i", "r4i")
_IMAGE, _RATIO = "src", "downsample_ratio"
_OUTPUTS = ("fgr", "pha", "r1o", "r2o", "r3o", "r4o")
_TRIAL_SIZE = Size(192, 128)
_SMALL_RATIO = 1 / 8
_DEEPEST_STRIDE = 16


def is_recurrent(path: Path) -> bool:
    inputs, _ = files.interface(path)
    return {_IMAGE, *STATES} <= {value.name for value in inputs}


@dataclass(frozen=True)
class Matte:
    """What one frame gives."""

    foreground: Array
    """The subject's colours from 0 to 1, as (3, height, width)."""
    alpha: Array
    """From 0 to 1, as (1, height, width)."""
    states: dict[str, Array]
    """The next frame's inputs, by name."""


class RecurrentNetwork:
    """Runs the graph on a frame of any size. The caller keeps the states, so threads may share it."""

    def __init__(
        self, model: Graph, trials: Trials, target: ProviderConfig, normalize: Affine, largest: Size
    ) -> None:
        types = _input_types(model)
        model = _with_free_sides(model)
        self.input = InputSpec(_IMAGE, "NCHW", 3, types[_IMAGE], None, (None, None))
        self.known_size = _TRIAL_SIZE
        self._normalize = normalize
        self._zeros = {name: np.zeros((1, 1, 1, 1), types[name]) for name in STATES}
        self._ratio_type = types[_RATIO]

        feed = self._feed(self.input.test_image(_TRIAL_SIZE), 1, {})
        try:
            _, _, *states = trials.open(model)(feed)
        except ModelError as error:
            raise ModelError(
                f"the graph fails on a first frame of {_TRIAL_SIZE}: {error}; use an export of "
                "RobustVideoMatting's onnx branch"
            ) from None
        self._state_bytes = sum(state.nbytes for state in states) / _TRIAL_SIZE.pixels
        self._unshrunk = self._measure(model, trials, 1)
        self._shrunk = self._measure(model, trials, _SMALL_RATIO)
        example = Example(_TRIAL_SIZE, partial(dict, feed), self.peak_bytes(_TRIAL_SIZE, 1))
        examples = Examples([example], are_usual=False)
        self.opened = [open_network(model, trials, target, examples, self.peak_bytes(largest, 1))]
        self.resident_bytes = self.opened[0].resident_bytes

    def _measure(self, model: Graph, trials: Trials, ratio: float) -> footprint.Footprint:
        """The footprint of a first frame at this ratio, which is a graph of one input."""
        first = Graph()
        first.CopyFrom(model)
        del first.graph.input[:]
        first.graph.input.extend(value for value in model.graph.input if value.name == _IMAGE)
        constants = self._zeros | {_RATIO: np.array([ratio], self._ratio_type)}
        first.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
        return footprint.measure(ImageGraph(first, trials, self.input, _TRIAL_SIZE))

    def peak_bytes(self, size: Size, ratio: float) -> int:
        """Most layers work at the downsampled size, and the last few at the frame's."""
        return self._unshrunk.peak(_downsampled(size, ratio)) + self._shrunk.peak(size)

    def state_bytes(self, size: Size, ratio: float) -> int:
        return math.ceil(self._state_bytes * _downsampled(size, ratio).pixels)

    def _feed(self, planes: Array, ratio: float, states: dict[str, Array]) -> Feed:
        image = self.input.tensor(planes, self._normalize)
        return {_IMAGE: image, _RATIO: np.array([ratio], self._ratio_type)} | self._zeros | states

    def run(
        self, planes: Array, ratio: float, states: dict[str, Array], context: RequestContext
    ) -> Matte:
        """`planes` are (3, height, width) in pixel units. A first frame has no `states`."""
        with context.timed("preprocess"):
            feed = self._feed(planes, ratio, states)
        size = self.input.size_of(feed[_IMAGE])
        shape = f"{size} at a ratio of {ratio:g}{'' if states else ', as a first frame'}"
        try:
            with context.timed("infer"):
                foreground, alpha, *after = self.opened[0].run(
                    feed, shape, context, shrink=not states
                )
        except RunError as error:
            raise UnsupportedSize(
                f"the network cannot run {shape}, since {error}; use another size or downsample_ratio"
            ) from None
        return Matte(
            finite(foreground[0].astype(np.float32, copy=False)),
            finite(alpha[0].astype(np.float32, copy=False)),
            # An output that stayed in the arena would keep a whole region of it.
            {name: state.copy() for name, state in zip(STATES, after, strict=True)},
        )


def _downsampled(size: Size, ratio: float) -> Size:
    """The size inside the network, rounded up as its strides may do."""
    width, height = (math.ceil(side * ratio / _DEEPEST_STRIDE) * _DEEPEST_STRIDE for side in size)
    return Size(width, height)


def _input_types(model: Graph) -> dict[str, np.dtype[np.generic]]:
    """Each input's type, of a graph that has the whole interface."""
    inputs = {value.name: value.type.tensor_type for value in lookup.real_inputs(model.graph)}
    has_names = set(inputs) == {_IMAGE, _RATIO, *STATES} and set(_OUTPUTS) <= set(
        lookup.output_names(model)
    )
    if not has_names or any(side.dim_value > 0 for side in inputs[_IMAGE].shape.dim[2:]):
        raise ModelError(
            f"a recurrent matting graph takes {_IMAGE} at any size, {', '.join(STATES)} and {_RATIO}, "
            f"and gives {', '.join(_OUTPUTS)}; use an export of RobustVideoMatting's onnx branch"
        )
    return {
        name: np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        for name, tensor in inputs.items()
    }


def _with_free_sides(model: Graph) -> Graph:
    """The export gives different sizes the same symbols, which a runtime may take to be equal."""
    editor = Editor(model)
    for value in lookup.real_inputs(model.graph):
        if value.name != _RATIO:
            channels = 3 if value.name == _IMAGE else f"{value.name}_channels"
            sides = (1, channels, f"{value.name}_height", f"{value.name}_width")
            editor.add_input(value.name, value.type.tensor_type.elem_type, sides)
    freed = editor.to_model(_OUTPUTS)
    del freed.graph.value_info[:]
    for value in freed.graph.output:
        value.type.tensor_type.ClearField("shape")
    return freed
