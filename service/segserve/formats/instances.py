"""`output=instances`: a list of objects, or an image of their numbers."""

import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segserve.errors import BadOption
from segserve.formats import png, rle, tensors
from segserve.formats.writer import Part, Writer, encoder, heading, npy_writer, tiff_writer
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.results.instances import NUMBER_DTYPE, Instance, Instances, Mask, colors, number_dtype
from segserve.results.spec import InstanceSpec
from segserve.work import Work


def prompt_entry(instance: Instance) -> dict[str, int | str]:
    """Some prompts give no entry, so each entry says which one it answers."""
    known = {"prompt": instance.prompt, "prompt_id": instance.prompt_id}
    return {key: value for key, value in known.items() if value is not None}


def _entry(instance: Instance, spec: InstanceSpec) -> dict[str, Any]:
    """All but its mask. The box is in the image's own coordinates."""
    left, top, width, height = instance.box or instance.mask.bounds
    bbox = left + spec.origin[0], top + spec.origin[1], width, height
    return {
        "class_id": instance.class_id,
        "name": instance.class_in(spec).name,
        "score": round(instance.score, 6),
        "bbox": [round(value, 3) for value in bbox],
        "pixels": instance.mask.pixels,
        **prompt_entry(instance),
    }


def document(result: Instances, work: Work) -> Iterator[bytes]:
    spec = result.spec

    def with_rle(instance: Instance) -> dict[str, Any]:
        with rle.runs_of(instance.mask, spec.size, work) as runs:
            encoded = {"size": spec.size.shape, "counts": runs.counts()}
        return _entry(instance, spec) | {"rle": encoded}

    listed = tensors.records(map(with_rle, result.items))
    return tensors.document({**heading(spec), "instances": listed})


def as_json(spec: InstanceSpec) -> Writer[bytes]:
    return encoder((), document, scratch_bytes=0)


def _whole_mask(mask: Mask, size: Size, work: Work) -> Array:
    """It takes memory only for the pages that hold the object, so that a scene may have thousands."""
    bounds = mask.bounds
    row_bytes = min(size.width, bounds.width + 2 * mmap.PAGESIZE)
    work.reserve(bounds.height * row_bytes + 2 * mmap.PAGESIZE)
    pages = mmap.mmap(-1, size.pixels, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with suppress(OSError):  # A kernel that has no huge pages refuses the advice.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    whole = np.frombuffer(pages, bool).reshape(size.shape)
    whole[bounds.slices] = mask.crop()
    return whole


def as_list(spec: InstanceSpec) -> Writer[list[dict[str, Any]]]:
    """For Python: the entries of the JSON, with a boolean mask in place of each RLE."""

    def write(result: Instances, work: Work) -> list[dict[str, Any]]:
        listed = []
        for instance in result.items:
            mask = _whole_mask(instance.mask, spec.size, work)
            listed.append(_entry(instance, spec) | {"mask": mask})
        return listed

    return Writer((), write, scratch_bytes=1)


def as_npy(spec: InstanceSpec) -> Writer[bytes]:
    return npy_writer(Writer((), lambda result, _: result.numbers()), NUMBER_DTYPE.itemsize)


def as_png(spec: InstanceSpec) -> Writer[bytes]:
    def parts(result: Instances, work: Work) -> Iterator[Part]:
        count = len(list(result.items))
        if number_dtype(count) != NUMBER_DTYPE:
            raise BadOption(
                f"there are {count} instances, more than a PNG can number; use format=tiff or npy"
            )
        numbers = result.numbers()
        if not spec.options.palette or count >= 255:
            return png.encode(numbers, dpi=spec.dpi)
        clear = 255 if spec.has_nodata else None
        palette = [(0, 0, 0), *colors(count)]
        return png.encode(numbers.astype(np.uint8), palette, None, spec.dpi, clear)

    return replace(encoder((), parts), honours=("palette",))


def as_tiff(spec: InstanceSpec) -> Writer[bytes]:
    def of_type(dtype: np.dtype[Any]) -> Writer[bytes]:
        return tiff_writer(spec, (), lambda blocks: blocks, dtype, ["instance"])

    def write(result: Instances, work: Work) -> bytes:
        dtype, blocks = result.number_blocks(work)
        return of_type(dtype).write(blocks, work)

    def save(result: Instances, path: Path, work: Work) -> None:
        dtype, blocks = result.number_blocks(work)
        writer = of_type(dtype)
        assert writer.save
        writer.save(blocks, path, work)

    usual = of_type(NUMBER_DTYPE)
    scratch_bytes = usual.scratch_bytes + NUMBER_DTYPE.itemsize
    return replace(usual, write=write, save=save, scratch_bytes=scratch_bytes, honours=("palette",))
