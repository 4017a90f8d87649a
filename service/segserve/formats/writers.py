"""The writer of each output in each of its formats, with what it costs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from segserve.context import RequestContext
from segserve.formats import documents, pictures, png, tensors
from segserve.formats.writer import Part, Writer, encoder
from segserve.imaging.arrays import Array, id_type
from segserve.imaging.classes import Color, Kind
from segserve.imaging.geo.extra import require_geo
from segserve.imaging.io.reader import Photo
from segserve.imaging.postprocess import paint, prediction
from segserve.imaging.postprocess.blocks import Block, OutputArray
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.imaging.vectors import finding, tracing
from segserve.options import Format

MakeArray = Callable[[ResultSpec], OutputArray]
Draw = Callable[[Photo, Array, ResultSpec], Array]
Document = Callable[[Iterable[Block], ResultSpec, RequestContext], dict[str, Any]]


def npy(make: MakeArray, spec: ResultSpec) -> Writer[bytes]:
    array = make(spec)
    return encoder((array,), lambda _, values: tensors.npy(values), reply_bytes=array.pixel_bytes)


def mask_png(spec: ResultSpec) -> Writer[bytes]:
    joined = spec.chosen or spec.kind is Kind.MULTILABEL
    array = prediction.union_mask(spec) if joined else prediction.mask(spec)
    indexed = spec.options.palette and not joined and array.pixel_bytes == 1
    palette = [c.color for c in spec.classes] if indexed else []
    clear = spec.nodata_id if spec.has_nodata else None
    return encoder((array,), lambda _, mask: png.encode(mask, palette, None, spec.dpi, clear))


def mask_json(spec: ResultSpec) -> Writer[bytes]:
    array, as_array = prediction.mask(spec), spec.options.encoding == "array"
    digits = array.planes * tensors.id_characters(2 if array.depth else len(spec.classes))
    return encoder(
        (array,),
        lambda done, mask: documents.mask_document(mask, spec, as_array, done.context),
        reply_bytes=digits if as_array else 0,
        scratch_bytes=3,
    )


def mask_tiff(spec: ResultSpec) -> Writer[bytes]:
    """The type's greatest value is nodata, so a union is 1 and not 255."""
    array, colors = prediction.mask(spec), [c.color for c in spec.classes]
    names = [spec.classes[i].name for i in spec.ids] if array.depth else ["class"]
    if spec.chosen or array.depth:
        colors = [(0, 0, 0), spec.classes[spec.ids[0]].color]
    if spec.chosen and not array.depth:
        array = replace(array, finish=lambda ids: prediction.union(ids, spec) & 1, nodata=0)
    shown = colors if spec.options.palette and len(names) == 1 else []
    return _tiff(spec, array, id_type(len(colors) + 1), names, shown)


def scores_png(spec: ResultSpec) -> Writer[bytes]:
    if spec.options.output == "probabilities" and len(spec.ids) == 2:
        spec = replace(spec, chosen=(1,))
    return encoder((prediction.grey(spec),), lambda _, grey: png.encode(grey, dpi=spec.dpi))


def scores_json(make: MakeArray, spec: ResultSpec) -> Writer[bytes]:
    array, as_array = make(spec), spec.options.encoding == "array"
    return encoder(
        (array,),
        lambda _, values: documents.scores_document(values, spec, as_array),
        reply_bytes=array.planes * (tensors.FLOAT_CHARACTERS if as_array else 16 / 3),
    )


def scores_tiff(make: MakeArray, spec: ResultSpec) -> Writer[bytes]:
    array = make(spec)
    names = [spec.classes[i].name for i in spec.ids] if array.depth else ["confidence"]
    return _tiff(spec, array, array.dtype, names, [])


def _tiff(
    spec: ResultSpec,
    array: OutputArray,
    dtype: np.dtype[Any],
    names: Sequence[str],
    colors: Sequence[Color],
) -> Writer[bytes]:
    require_geo("format=tiff")
    from segserve.formats.geotiff import GeoTiff

    file, size = GeoTiff(spec, dtype, names, colors), array.planes * dtype.itemsize
    return Writer(
        (array,),
        lambda done, blocks: file.encode(blocks, done.context),
        reply_bytes=size
        * (0.9 if dtype.kind == "f" else 0.5),  # Deflate leaves this much of noise.
        scratch_bytes=1.5 * size,
        by_block=True,
        save=lambda path, done, blocks: file.save(path, blocks, done.context),
    )


def picture(make: MakeArray, draw: Draw, form: Format, spec: ResultSpec) -> Writer[bytes]:
    def parts(done: Prediction, values: Array) -> Iterator[Part]:
        assert done.photo
        return pictures.encode(draw(done.photo, values, spec), form, done.photo.profile, spec.dpi)

    channels = 4 if spec.options.output == "cutout" and not spec.options.background else 3
    return encoder(
        (make(spec),),
        parts,
        # Deflate leaves about half of a photograph, and the others far less.
        reply_bytes=channels / (2 if form == "png" else 8),
        scratch_bytes=paint.BYTES_PER_PIXEL + pictures.ENCODING_BYTES[form],
        needs_photo=True,
    )


def listing(document: Document, spec: ResultSpec) -> Writer[bytes]:
    def parts(done: Prediction, blocks: Iterator[Block]) -> Iterator[Part]:
        items = document(blocks, spec, done.context).items()
        return tensors.document(
            {k: tensors.records(v) if isinstance(v, Iterator) else v for k, v in items}
        )

    arrays = finding.arrays_for(spec, scored=spec.options.output == "regions")
    return encoder(arrays, parts, scratch_bytes=tracing.BYTES_PER_PIXEL, by_block=True)
