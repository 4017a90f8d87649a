"""A way to deliver a prediction, with what it costs, so that limits apply before any work."""

import io
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Generic, TypeVar

from segserve.context import RequestContext
from segserve.imaging.geo import sidecars
from segserve.imaging.postprocess.blocks import OutputArray
from segserve.imaging.postprocess.prediction import Prediction
from segserve.system.files import whole_file
from segserve.system.limits import MB

T_co = TypeVar("T_co", covariant=True)
Part = bytes | memoryview
_GROWTH = 1.15  # A growing buffer takes this many times its content.


@dataclass(frozen=True)
class Writer(Generic[T_co]):
    """The arrays that an output needs, the function that makes the result, and its cost."""

    arrays: tuple[OutputArray, ...]
    write: Callable[..., T_co]
    """Takes the `Prediction`, then the values of each of `arrays`, or else the blocks."""
    media_type: str = "application/json"
    reply_bytes: float = 0
    """The reply's likely size for each pixel; zero where only the mask's shapes decide it."""
    scratch_bytes: float = 0
    """The bytes for each pixel that `write` needs, beside the arrays and the reply."""
    needs_photo: bool = False
    by_block: bool = False
    """Whether `write` takes an iterator of blocks, and so need not hold the whole result."""
    save: Callable[..., None] | None = None
    """As `write`, but to the path that it is given first."""
    headers: dict[str, str] = field(default_factory=dict)
    """What a protocol says of the reply outside its body. `write` may add to them."""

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

        def write(*given: Any) -> None:
            assert self.save
            with whole_file(target) as partial:
                self.save(partial, *given)
                finish(partial)
                # A GIS would show what it derived from an earlier result as though it were this one.
                for place, ending in product({target, target.resolve()}, sidecars.DERIVED):
                    if os.path.isfile(derived := f"{place}{ending}"):
                        os.unlink(derived)

        fields: dict[str, Any] = vars(self) | {"write": write, "reply_bytes": 0}
        return Writer(**fields)

    def __call__(self, prediction: Prediction) -> T_co:
        blocks, context = prediction.blocks(*self.arrays), prediction.context
        # The last step of the blocks frees the image, so a lone block is read to its end first.
        whole = [] if prediction.streamed else list(blocks)
        given = [iter(whole or blocks)] if self.by_block else whole[0].arrays
        # The reply reserves its bytes as it is written, starting with those that were planned.
        context.mark_unused(int(_GROWTH * self.reply_bytes * prediction.spec.size.pixels))
        with context.timed("encode"):
            return self.write(prediction, *given)


def encoder(
    arrays: tuple[OutputArray, ...], parts: Callable[..., Iterable[Part]], **details: Any
) -> Writer[bytes]:
    """A writer of bytes. `parts` takes what `Writer.write` takes; `details` are its other fields."""

    def write(prediction: Prediction, *values: Any) -> bytes:
        return _join(parts(prediction, *values), prediction.context)

    def save(path: Path, *given: Any) -> None:
        with path.open("wb") as file:
            file.writelines(parts(*given))

    return Writer(arrays, write, save=save, **details)


def _join(parts: Iterable[Part], context: RequestContext) -> bytes:
    reply = io.BytesIO()
    for part in parts:
        # A copy holds the GIL, so a large part is copied in steps.
        for start in range(0, len(part), 4 * MB):
            piece = memoryview(part)[start : start + 4 * MB]
            context.reserve(int(_GROWTH * len(piece)) + 1)
            reply.write(piece)
    return reply.getvalue()
