"""A way to deliver a prediction, with what it costs, so that limits apply before any work."""

import filecmp
import io
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from segserve.formats import tensors
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color
from segserve.imaging.geo import sidecars
from segserve.imaging.geo.extra import require_geo
from segserve.results import Prediction
from segserve.results.instances import Instances
from segserve.results.semantic import Block, Layer
from segserve.results.spec import ResultSpec, SemanticSpec, Spec
from segserve.system.files import whole_file
from segserve.system.limits import MB
from segserve.work import Work

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Part = bytes | memoryview
_GROWTH = 1.15  # A growing buffer takes this many times its content.
_SCRATCH_BYTES = np.dtype(
    np.float32
).itemsize  # A writer that states nothing gets one plane of floats.


@dataclass(frozen=True)
class Writer(Generic[T_co]):
    """The layers that an output needs, the function that makes it, and its cost."""

    layers: tuple[Layer, ...]
    write: Callable[[Any, Work], T_co]
    """Takes the kind of result whose spec this writer was made for."""
    media_type: str = "application/json"
    reply_bytes: float = 0
    """The reply's likely size for each pixel; zero where only the mask's shapes decide it."""
    scratch_bytes: float = _SCRATCH_BYTES
    """The bytes for each pixel that `write` needs, beside the layers and the reply."""
    needs_photo: bool = False
    save: Callable[[Any, Path, Work], None] | None = None
    """As `write`, but to a file."""
    headers: Callable[[], dict[str, str]] = dict
    """Gives what a protocol says of the reply outside its body, once that is written."""
    honours: tuple[str, ...] = ()
    """Which of the options that only some formats have, `palette` and `encoding`, it follows."""

    @property
    def array_bytes(self) -> int:
        return sum(layer.pixel_bytes for layer in self.layers)

    @property
    def memory_bytes(self) -> float:
        """The bytes for each pixel to reserve before the work starts."""
        return self.array_bytes + self.scratch_bytes + _GROWTH * self.reply_bytes

    def to_file(
        self, target: Path, finish: Callable[[Path], None] = lambda path: None
    ) -> "Writer[None]":
        """A writer that makes this file, which appears whole or not at all.

        `finish` is given the file just before it takes its name.
        """

        def write(prediction: Prediction, work: Work) -> None:
            assert self.save
            with whole_file(target) as partial:
                self.save(prediction, partial, work)
                finish(partial)
                for sidecar in outdated_sidecars(target, partial):
                    sidecar.unlink(missing_ok=True)

        return Writer(self.layers, write, self.media_type, 0, self.scratch_bytes, self.needs_photo)

    def __call__(self, prediction: Prediction, work: Work) -> T_co:
        # The reply reserves its bytes as it is written, starting with those that were planned.
        work.mark_unused(int(_GROWTH * self.reply_bytes * prediction.spec.size.pixels))
        with work.timed("encode"):
            return self.write(prediction, work)


def outdated_sidecars(target: Path, new: Path) -> list[Path]:
    """The files about an earlier result that a GIS would show as though they were about `new`."""
    places = product({target, target.resolve()}, sidecars.DERIVED)
    found = [Path(name) for name in (f"{p}{end}" for p, end in places) if os.path.isfile(name)]
    if found and target.is_file() and filecmp.cmp(target, new, shallow=False):
        return []
    return found


def heading(spec: ResultSpec) -> dict[str, Any]:
    """The keys with which every JSON result starts."""
    return {"model": spec.model, "width": spec.size.width, "height": spec.size.height}


def for_any_result(make: Callable[[SemanticSpec], Writer[T]], spec: Spec) -> Writer[T]:
    """A writer of class ids also takes instances, which are first painted with their classes."""
    if isinstance(spec, SemanticSpec):
        return make(spec)
    writer = make(spec.as_semantic())

    def write(result: Instances, work: Work) -> T:
        return writer.write(result.as_semantic(work), work)

    def save(result: Instances, path: Path, work: Work) -> None:
        assert writer.save
        writer.save(result.as_semantic(work), path, work)

    scratch_bytes = writer.scratch_bytes + writer.array_bytes
    return replace(writer, layers=(), write=write, save=save, scratch_bytes=scratch_bytes)


def together(*writers: Writer[Any]) -> Writer[list[Any]]:
    """Gives the value of each of these, from one prediction."""
    return Writer(
        tuple(dict.fromkeys(layer for writer in writers for layer in writer.layers)),
        lambda prediction, work: [writer.write(prediction, work) for writer in writers],
        scratch_bytes=sum(writer.scratch_bytes for writer in writers),
        needs_photo=any(writer.needs_photo for writer in writers),
    )


def encoder(
    layers: tuple[Layer, ...],
    parts: Callable[[Any, Work], Iterable[Part]],
    reply_bytes: float = 0,
    scratch_bytes: float = _SCRATCH_BYTES,
) -> Writer[bytes]:
    """A writer of bytes, which come in parts."""

    def write(prediction: Prediction, work: Work) -> bytes:
        return _join(parts(prediction, work), work)

    def save(prediction: Prediction, path: Path, work: Work) -> None:
        with path.open("wb") as file:
            file.writelines(parts(prediction, work))

    return Writer(layers, write, reply_bytes=reply_bytes, scratch_bytes=scratch_bytes, save=save)


def npy_writer(array: Writer[Array], pixel_bytes: int) -> Writer[bytes]:
    def parts(prediction: Prediction, work: Work) -> Iterable[Part]:
        return tensors.npy(array.write(prediction, work))

    return encoder(array.layers, parts, pixel_bytes, array.scratch_bytes)


def tiff_writer(
    spec: ResultSpec,
    layers: tuple[Layer, ...],
    blocks: Callable[[Any], Iterable[tuple[Block, Array]]],
    dtype: np.dtype[Any],
    names: Sequence[str],
    colors: Sequence[Color] = (),
) -> Writer[bytes]:
    """`blocks` gives each block of a result with its pixels, and `names` has one for each band."""
    require_geo("format=tiff")
    from segserve.formats.geotiff import GeoTiff

    file = GeoTiff(spec, dtype, names, colors)
    pixel_bytes = len(names) * dtype.itemsize
    deflated = 0.9 if dtype.kind == "f" else 0.5  # Deflate leaves this share of noise.
    return Writer(
        layers,
        lambda prediction, work: file.encode(blocks(prediction), work),
        reply_bytes=deflated * pixel_bytes,
        scratch_bytes=1.5 * pixel_bytes,
        save=lambda prediction, path, work: file.save(path, blocks(prediction), work),
    )


def _join(parts: Iterable[Part], context: Work) -> bytes:
    reply = io.BytesIO()
    for part in parts:
        # A copy holds the GIL, so a large part is copied in steps.
        for start in range(0, len(part), 4 * MB):
            piece = memoryview(part)[start : start + 4 * MB]
            context.reserve(int(_GROWTH * len(piece)) + 1)
            reply.write(piece)
    return reply.getvalue()
