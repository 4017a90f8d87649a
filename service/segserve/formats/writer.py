"""A way to deliver a prediction, with what it costs, so that limits apply before any work."""

import filecmp
import io
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Generic, TypeVar

from segserve.imaging.geo import sidecars
from segserve.results.blocks import OutputArray
from segserve.results.prediction import Prediction
from segserve.system.files import whole_file
from segserve.system.limits import MB
from segserve.work import Work

T_co = TypeVar("T_co", covariant=True)
Part = bytes | memoryview
_GROWTH = 1.15  # A growing buffer takes this many times its content.


@dataclass(frozen=True)
class Writer(Generic[T_co]):
    """The arrays that an output needs, the function that makes the result, and its cost."""

    arrays: tuple[OutputArray, ...]
    write: Callable[[Prediction], T_co]
    media_type: str = "application/json"
    reply_bytes: float = 0
    """The reply's likely size for each pixel; zero where only the mask's shapes decide it."""
    scratch_bytes: float = 0
    """The bytes for each pixel that `write` needs, beside the arrays and the reply."""
    needs_photo: bool = False
    save: Callable[[Prediction, Path], None] | None = None
    """As `write`, but to a file."""
    headers: Callable[[], dict[str, str]] = dict
    """Gives what a protocol says of the reply outside its body, once that is written."""

    @property
    def array_bytes(self) -> int:
        return sum(array.pixel_bytes for array in self.arrays)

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

        def write(prediction: Prediction) -> None:
            assert self.save
            with whole_file(target) as partial:
                self.save(prediction, partial)
                finish(partial)
                for sidecar in outdated_sidecars(target, partial):
                    sidecar.unlink(missing_ok=True)

        return Writer(self.arrays, write, self.media_type, 0, self.scratch_bytes, self.needs_photo)

    def __call__(self, prediction: Prediction) -> T_co:
        # The reply reserves its bytes as it is written, starting with those that were planned.
        prediction.context.mark_unused(
            int(_GROWTH * self.reply_bytes * prediction.spec.size.pixels)
        )
        with prediction.context.timed("encode"):
            return self.write(prediction)


def outdated_sidecars(target: Path, new: Path) -> list[Path]:
    """The files about an earlier result that a GIS would show as though they were about `new`."""
    places = product({target, target.resolve()}, sidecars.DERIVED)
    found = [Path(name) for name in (f"{p}{end}" for p, end in places) if os.path.isfile(name)]
    if found and target.is_file() and filecmp.cmp(target, new, shallow=False):
        return []
    return found


def encoder(
    arrays: tuple[OutputArray, ...],
    parts: Callable[[Prediction], Iterable[Part]],
    reply_bytes: float = 0,
    scratch_bytes: float = 0,
) -> Writer[bytes]:
    """A writer of bytes, which come in parts."""

    def write(prediction: Prediction) -> bytes:
        return _join(parts(prediction), prediction.context)

    def save(prediction: Prediction, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(parts(prediction))

    return Writer(arrays, write, reply_bytes=reply_bytes, scratch_bytes=scratch_bytes, save=save)


def _join(parts: Iterable[Part], context: Work) -> bytes:
    reply = io.BytesIO()
    for part in parts:
        # A copy holds the GIL, so a large part is copied in steps.
        for start in range(0, len(part), 4 * MB):
            piece = memoryview(part)[start : start + 4 * MB]
            context.reserve(int(_GROWTH * len(piece)) + 1)
            reply.write(piece)
    return reply.getvalue()
