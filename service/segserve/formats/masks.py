"""`output=mask`, in each of its formats."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from segserve.errors import BadOption
from segserve.formats import png, rle, tensors
from segserve.formats.writer import Part, Writer, encoder, heading, npy_writer, tiff_writer
from segserve.imaging.arrays import Array, id_type
from segserve.results import semantic
from segserve.results.semantic import Block, SemanticResult
from segserve.results.spec import SemanticSpec
from segserve.work import Work


def as_array(spec: SemanticSpec) -> Writer[Array]:
    """The labels; or where classes are chosen among ids, their union."""
    layer = semantic.labels(spec)
    if spec.chosen and not spec.multilabel:
        return Writer((layer,), lambda result, _: semantic.union(result.whole(layer), spec))
    return Writer((layer,), lambda result, _: result.whole(layer), scratch_bytes=0)


def as_npy(spec: SemanticSpec) -> Writer[bytes]:
    return npy_writer(as_array(spec), semantic.labels(spec).pixel_bytes)


def as_png(spec: SemanticSpec) -> Writer[bytes]:
    if spec.multilabel:
        require_one_class(spec)
    layer = semantic.labels(spec)
    joined = bool(spec.chosen) or spec.multilabel
    indexed = spec.options.palette and not joined and layer.pixel_bytes == 1
    palette = [item.color for item in spec.classes] if indexed else []
    clear = spec.nodata_id if spec.has_nodata else None

    def parts(result: SemanticResult, work: Work) -> Iterator[Part]:
        labels = result.whole(layer)
        pixels = semantic.union(labels, spec) if joined else labels
        return png.encode(pixels, palette, None, spec.dpi, clear)

    return replace(encoder((layer,), parts, scratch_bytes=int(joined)), honours=("palette",))


def require_one_class(spec: SemanticSpec) -> None:
    """For an output with a plane for each class, of which a PNG holds one."""
    if len(spec.ids) > 1:
        raise BadOption(
            f"a PNG holds one class of output={spec.options.output} for this model, not "
            f"{len(spec.ids)}; name one in classes, or use format=json or npy"
        )


def as_tiff(spec: SemanticSpec) -> Writer[bytes]:
    layer = semantic.labels(spec)
    names = [spec.classes[i].name for i in spec.ids] if spec.multilabel else ["class"]
    colors = [item.color for item in spec.classes]
    if spec.chosen or spec.multilabel:
        colors = [(0, 0, 0), spec.classes[spec.ids[0]].color]

    def pixels(block: Block) -> Array:
        if spec.chosen and not spec.multilabel:
            # The type's greatest value is nodata, so a union is 1 and not 255.
            return semantic.union(block.arrays[layer], spec) & 1
        return block.arrays[layer]

    def blocks(result: SemanticResult) -> Iterator[tuple[Block, Array]]:
        return ((block, pixels(block)) for block in result.blocks)

    shown = colors if spec.options.palette and len(names) == 1 else []
    writer = tiff_writer(spec, (layer,), blocks, id_type(len(colors) + 1), names, shown)
    return replace(writer, honours=("palette",))


def as_json(spec: SemanticSpec) -> Writer[bytes]:
    layer = semantic.labels(spec)
    as_numbers = spec.options.encoding == "array"

    def entry(class_id: int, runs: rle.Runs) -> dict[str, Any]:
        left, top, width, height = runs.bbox
        bbox = [left + spec.origin[0], top + spec.origin[1], width, height]
        about = vars(spec.classes[class_id]) | {"pixels": runs.pixels, "bbox": bbox}
        if not as_numbers:
            about["rle"] = {"size": spec.size.shape, "counts": runs.counts()}
        return about

    def parts(result: SemanticResult, work: Work) -> Iterator[Part]:
        labels = result.whole(layer)
        classes = tensors.items(entry(*found) for found in _runs_of_each_class(labels, spec, work))
        rows = {"mask": tensors.numbers(labels)} if as_numbers else {}
        return tensors.document({**heading(spec), "classes": classes, **rows})

    digits = layer.planes * tensors.id_characters(2 if spec.multilabel else len(spec.classes))
    writer = encoder((layer,), parts, reply_bytes=digits if as_numbers else 0)
    return replace(writer, honours=("encoding",))


def _runs_of_each_class(
    labels: Array, spec: SemanticSpec, work: Work
) -> Iterator[tuple[int, rle.Runs]]:
    if spec.multilabel:
        for of, plane in semantic.class_planes(labels, spec, work):
            with rle.runs_by_class(plane, work) as found:
                yield of.id, found[1]
    else:
        with rle.runs_by_class(labels, work) as found:
            yield from ((class_id, found[class_id]) for class_id in spec.ids if class_id in found)
