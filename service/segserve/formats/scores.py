"""`output=probabilities` and `output=confidence`, in each of their formats."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from segserve.formats import png, tensors
from segserve.formats.masks import require_one_class
from segserve.formats.writer import Part, Writer, encoder, heading, npy_writer, tiff_writer
from segserve.imaging.arrays import Array
from segserve.results import semantic
from segserve.results.semantic import Block, Layer, SemanticResult
from segserve.results.spec import SemanticSpec
from segserve.work import Work

LayerOf = Callable[[SemanticSpec], Layer]


def as_array(layer_of: LayerOf, spec: SemanticSpec) -> Writer[Array]:
    layer = layer_of(spec)
    return Writer((layer,), lambda result, _: result.whole(layer), scratch_bytes=0)


def as_npy(layer_of: LayerOf, spec: SemanticSpec) -> Writer[bytes]:
    return npy_writer(as_array(layer_of, spec), layer_of(spec).pixel_bytes)


def confidence_png(spec: SemanticSpec) -> Writer[bytes]:
    layer = semantic.grey(spec)
    return encoder(
        (layer,), lambda result, _: png.encode(result.whole(layer), dpi=spec.dpi), scratch_bytes=0
    )


def probabilities_png(spec: SemanticSpec) -> Writer[bytes]:
    if len(spec.classes) == 2 and not spec.chosen and not spec.multilabel:
        spec = replace(spec, chosen=(1,))  # The background's probability is the rest.
    require_one_class(spec)
    return confidence_png(spec)


def as_json(layer_of: LayerOf, spec: SemanticSpec) -> Writer[bytes]:
    layer = layer_of(spec)
    as_numbers = spec.options.encoding == "array"

    def parts(result: SemanticResult, work: Work) -> Iterator[Part]:
        scores = result.whole(layer)
        data = tensors.numbers(scores) if as_numbers else tensors.base64([tensors.raw(scores)])
        classes = [{"id": index, "name": spec.classes[index].name} for index in spec.ids]
        about = {"classes": classes, "shape": scores.shape, "dtype": "float32"}
        return tensors.document({**heading(spec), **about, "data": data})

    characters = tensors.FLOAT_CHARACTERS if as_numbers else layer.dtype.itemsize * 4 / 3
    return replace(encoder((layer,), parts, layer.planes * characters), honours=("encoding",))


def as_tiff(layer_of: LayerOf, spec: SemanticSpec) -> Writer[bytes]:
    layer = layer_of(spec)

    def blocks(result: SemanticResult) -> Iterator[tuple[Block, Array]]:
        return ((block, block.arrays[layer]) for block in result.blocks)

    names = [spec.classes[index].name for index in spec.ids] if layer.depth else ["confidence"]
    return tiff_writer(spec, (layer,), blocks, layer.dtype, names)
