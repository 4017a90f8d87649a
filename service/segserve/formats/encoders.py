"""The writer of each output in each of its formats, with what it costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from segserve.formats import documents, pictures, png, tensors
from segserve.formats.writer import Part, Writer, encoder
from segserve.imaging.arrays import Array, id_type
from segserve.imaging.classes import Color, Kind
from segserve.imaging.geo.extra import require_geo
from segserve.imaging.io.reader import Photo
from segserve.options import Format
from segserve.results import instances, output_arrays, paint
from segserve.results.blocks import OutputArray
from segserve.results.prediction import Prediction
from segserve.results.spec import ResultSpec
from segserve.results.vectors import contours, finding

MakeArray = Callable[[ResultSpec], OutputArray]
Draw = Callable[[Photo, Array, ResultSpec], Array]
Document = Callable[[Prediction], dict[str, Any]]


def npy(make: MakeArray, spec: ResultSpec) -> Writer[bytes]:
    array = make(spec)
    return encoder((array,), lambda p: tensors.npy(p.arrays[0]), reply_bytes=array.pixel_bytes)


def mask_png(spec: ResultSpec) -> Writer[bytes]:
    joined = spec.chosen or spec.kind is Kind.MULTILABEL
    array = output_arrays.union_mask(spec) if joined else output_arrays.mask(spec)
    indexed = spec.options.palette and not joined and array.pixel_bytes == 1
    palette = [c.color for c in spec.classes] if indexed else []
    clear = spec.nodata_id if spec.has_nodata else None
    return encoder((array,), lambda p: png.encode(p.arrays[0], palette, None, spec.dpi, clear))


def mask_json(spec: ResultSpec) -> Writer[bytes]:
    array, as_array = output_arrays.mask(spec), spec.options.encoding == "array"
    digits = array.planes * tensors.id_characters(2 if array.depth else len(spec.classes))
    return encoder(
        (array,),
        lambda p: documents.mask_document(p.arrays[0], spec, as_array, p.context),
        reply_bytes=digits if as_array else 0,
        scratch_bytes=3,
    )


def mask_tiff(spec: ResultSpec) -> Writer[bytes]:
    """The type's greatest value is nodata, so a union is 1 and not 255."""
    array, colors = output_arrays.mask(spec), [c.color for c in spec.classes]
    names = [spec.classes[i].name for i in spec.ids] if array.depth else ["class"]
    if spec.chosen or array.depth:
        colors = [(0, 0, 0), spec.classes[spec.ids[0]].color]
    if spec.chosen and not array.depth:
        array = replace(array, finish=lambda ids: output_arrays.union(ids, spec) & 1, nodata=0)
    shown = colors if spec.options.palette and len(names) == 1 else []
    return _tiff(spec, array, id_type(len(colors) + 1), names, shown)


def instances_png(spec: ResultSpec) -> Writer[bytes]:
    def parts(prediction: Prediction) -> Iterator[Part]:
        (ids,), count = prediction.arrays, len(prediction.instances)
        clear = 255 if spec.has_nodata else None
        if not spec.options.palette or count >= 255:
            return png.encode(ids, dpi=spec.dpi)
        palette = [(0, 0, 0), *instances.colors(count)]
        return png.encode(ids.astype(np.uint8), palette, None, spec.dpi, clear)

    return encoder((output_arrays.instance_ids(spec),), parts, scratch_bytes=1)


def instances_json(spec: ResultSpec) -> Writer[bytes]:
    return encoder((), documents.instances_document, scratch_bytes=3)


def instances_tiff(spec: ResultSpec) -> Writer[bytes]:
    array = output_arrays.instance_ids(spec)
    return _tiff(spec, array, array.dtype, ["instance"], [])


def probabilities_png(spec: ResultSpec) -> Writer[bytes]:
    return scores_png(replace(spec, chosen=(1,)) if len(spec.ids) == 2 else spec)


def scores_png(spec: ResultSpec) -> Writer[bytes]:
    return encoder((output_arrays.grey(spec),), lambda p: png.encode(p.arrays[0], dpi=spec.dpi))


def scores_json(make: MakeArray, spec: ResultSpec) -> Writer[bytes]:
    array, as_array = make(spec), spec.options.encoding == "array"
    return encoder(
        (array,),
        lambda p: documents.scores_document(p.arrays[0], spec, as_array),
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
        lambda p: file.encode(p.blocks, p.context),
        reply_bytes=size
        * (0.9 if dtype.kind == "f" else 0.5),  # Deflate leaves this much of noise.
        scratch_bytes=1.5 * size,
        save=lambda p, path: file.save(path, p.blocks, p.context),
    )


def picture(make: MakeArray, draw: Draw, form: Format, spec: ResultSpec) -> Writer[bytes]:
    def parts(prediction: Prediction) -> Iterator[Part]:
        photo = prediction.photo
        assert photo
        return pictures.encode(
            draw(photo, prediction.arrays[0], spec), form, photo.profile, spec.dpi
        )

    channels = 4 if draw is paint.cutout and not spec.options.background else 3
    # Deflate leaves about half of a photograph, and the others far less.
    reply_bytes = channels / (2 if form == "png" else 8)
    scratch_bytes = paint.bytes_per_pixel(spec) + pictures.ENCODING_BYTES[form]
    return replace(encoder((make(spec),), parts, reply_bytes, scratch_bytes), needs_photo=True)


def listing(document: Document, scored: bool, spec: ResultSpec) -> Writer[bytes]:
    def parts(prediction: Prediction) -> Iterator[Part]:
        items = document(prediction).items()
        return tensors.document(
            {k: tensors.records(v) if isinstance(v, Iterator) else v for k, v in items}
        )

    return encoder(finding.arrays_for(spec, scored), parts, scratch_bytes=contours.BYTES_PER_PIXEL)
