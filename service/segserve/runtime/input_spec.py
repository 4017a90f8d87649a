"""A graph's image input, and how pixels are laid out for it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from onnx import TensorProto, helper

from segserve.errors import ModelError
from segserve.geometry import Size, SizeRule
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.lookup import Graph
from segserve.system.cache import cached

Layout = Literal["NCHW", "NHWC"]
_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)


@dataclass(frozen=True)
class InputSpec:
    """The name, layout, type and fixed sides of the image tensor that a graph takes."""

    name: str
    layout: Layout
    channels: int
    dtype: np.dtype[Any]
    batch: int | None
    fixed: tuple[int | None, int | None]
    """Width and height, where the graph insists on them."""
    sizes: SizeRule = SizeRule()  # noqa: RUF009
    """The other sides that the graph runs."""

    @property
    def takes_pixels(self) -> bool:
        return bool(self.dtype == np.uint8)

    @property
    def shape(self) -> list[int | None]:
        width, height = self.fixed
        if self.layout == "NCHW":
            return [self.batch, self.channels, height, width]
        return [self.batch, height, width, self.channels]

    def describe(self) -> dict[str, Any]:
        about = {"name": self.name, "layout": self.layout, "dtype": self.dtype.name}
        sides = {"width": self.fixed[0], "height": self.fixed[1], "multiple": self.sizes.multiple}
        return about | {"channels": self.channels} | sides

    def fitted(self, size: Size) -> Size:
        return size.fitted(self.fixed)

    def fed(self, size: Size) -> Size:
        """The size at which an image is run: stretched to fixed sides, and padded on free ones."""
        return self.sizes.covering(size).fitted(self.fixed)

    def size_of(self, tensor: Array) -> Size:
        height, width = tensor.shape[2:] if self.layout == "NCHW" else tensor.shape[1:3]
        return Size(width, height)

    def tensor(self, planes: Array, normalize: Affine) -> Array:
        """From (channels, height, width) in pixel units to what the graph takes."""
        if not self.takes_pixels:
            planes = normalize(planes)
        elif planes.dtype != np.uint8:
            planes = np.rint(np.clip(planes, 0, 255))
        laid_out = planes if self.layout == "NCHW" else planes.transpose(1, 2, 0)
        batch: Array = np.broadcast_to(laid_out, (self.batch or 1, *laid_out.shape))
        return np.ascontiguousarray(batch, self.dtype)

    def test_image(self, size: Size) -> Array:
        """Repeatable pixels with both large shapes and fine detail."""
        return _test_image(self.channels, size).copy()


@cached(lambda pixels: pixels.nbytes)
def _test_image(channels: int, size: Size) -> Array:
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 224, (channels, 6, 6), np.uint8)
    rows, columns = (np.arange(side) * 6 // side for side in size.shape)
    pixels: Array = blocks.take(columns, axis=2).take(rows, axis=1)
    pixels += rng.integers(0, 32, pixels.shape, np.uint8)
    return pixels


def lacks_batch_axis(model: Graph) -> bool:
    """Whether the input is one image alone. Three free axes may as well be a batch of grey images."""
    inputs = lookup.real_inputs(model.graph)
    sides = [side.dim_value for value in inputs for side in value.type.tensor_type.shape.dim]
    return len(inputs) == 1 and len(sides) == 3 and (sides[0] > 0 or sides[2] in (1, 3, 4))


def possible_inputs(model: Graph, channels: int | None = None) -> list[InputSpec]:
    """The readings of the input that its declared shape allows, likeliest first.

    `channels` is the config's count, for a graph that leaves it open. An input that lacks a batch
    axis is read as `with_batch_axis` makes it.
    """
    inputs = lookup.real_inputs(model.graph)
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs) or "none"
        raise ModelError(
            f"the graph's inputs are {names}, but segserve feeds one image; export a model that "
            "needs no trimap or state"
        )
    name = inputs[0].name
    tensor = inputs[0].type.tensor_type
    dims = [d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim] or [None] * 4
    if lacks_batch_axis(model):
        dims = [1, *dims]
    specs = []
    if len(dims) == 4 and tensor.elem_type in _TYPES:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        first = InputSpec(name, "NCHW", dims[1] or 0, dtype, dims[0], (dims[3], dims[2]))
        last = InputSpec(name, "NHWC", dims[3] or 0, dtype, dims[0], (dims[2], dims[1]))
        specs = [spec for spec in (first, last) if spec.channels in (1, 3)]
        stated = sorted((p for p in (first, last) if p.channels), key=lambda p: p.channels)
        # A graph seldom fixes one side alone, so such a reading has taken a side for the channels.
        specs = specs or [p for p in stated if all(p.fixed) or not any(p.fixed)][:1]
        if not specs:
            counts = dict.fromkeys((channels or 3, 3, 1))
            specs = [
                replace(p, channels=c) for c in counts for p in (first, last) if not p.channels
            ]
            specs += stated[:1]
    if not specs:
        raise ModelError(
            f"the graph's input is {TensorProto.DataType.Name(tensor.elem_type).lower()} "
            f"{[d or -1 for d in dims]}; segserve feeds float or uint8 images, as NCHW or NHWC, or "
            "as CHW or HWC with a fixed number of channels"
        )
    return specs


def with_input(model: Graph, spec: InputSpec) -> Graph:
    """The graph with its input declared anew."""
    editor = Editor(model)
    _declare(editor, spec)
    return editor.to_model()


def _declare(editor: Editor, spec: InputSpec) -> str:
    shape = [size or axis for size, axis in zip(spec.shape, spec.layout, strict=True)]
    return editor.add_input(spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), shape)


def fold_normalize(
    model: Graph, spec: InputSpec, normalize: Affine, layout: Layout = "NHWC"
) -> tuple[Graph, InputSpec]:
    """A graph that takes uint8, and casts, transposes and normalises it by itself."""
    folded = replace(spec, name="segserve.image.0", layout=layout, dtype=np.dtype(np.uint8))
    editor = Editor(model)
    shape = (-1, 1, 1) if spec.layout == "NCHW" else (-1,)
    # The Cast comes first, since not every provider transposes uint8.
    value = editor.add("Cast", _declare(editor, folded), to=TensorProto.FLOAT)
    if spec.layout != layout:
        value = editor.add("Transpose", value, perm=[0, 3, 1, 2])
    value = editor.add("Mul", value, normalize.scale.reshape(shape))
    value = editor.add("Add", value, normalize.offset.reshape(shape))
    kind = helper.np_dtype_to_tensor_dtype(spec.dtype)
    editor.replace(spec.name, editor.add("Cast", value, to=kind))
    return editor.to_model(), folded
