"""A way to deliver a prediction, with what it costs, so that limits apply before any work."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.imaging.postprocess.prediction import OutputArray, Prediction
from segserve.system.limits import MB

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
Part = bytes | memoryview
_GROWTH = 1.15  # A growing buffer takes this many times its content.


@dataclass(frozen=True)
class Writer(Generic[T_co]):
    """The arrays that an output needs, the function that makes the result, and its cost."""

    arrays: tuple[OutputArray, ...]
    write: Callable[..., T_co]
    """Takes the `Prediction`, then the values of each of `arrays`."""
    media_type: str = "application/json"
    reply_bytes: float = 0
    """The reply's likely size for each pixel; zero where only the mask's shapes decide it."""
    scratch_bytes: float = 0
    """The bytes for each pixel that `write` needs, beside the arrays and the reply."""
    needs_photo: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    """What a protocol says of the reply outside its body. `write` may add to them."""

    @property
    def memory_bytes(self) -> float:
        """The bytes for each pixel to reserve before the work starts."""
        arrays = sum(array.pixel_bytes for array in self.arrays)
        return arrays + self.scratch_bytes + _GROWTH * self.reply_bytes

    def then(self, function: Callable[[T_co], U]) -> "Writer[U]":
        """A writer that passes this one's result to a function, while its memory is still held."""
        fields: dict[str, Any] = vars(self) | {"write": lambda *given: function(self.write(*given))}
        return Writer(**fields)

    def __call__(self, prediction: Prediction) -> T_co:
        arrays, context = prediction.gather(*self.arrays), prediction.context
        # The reply reserves its bytes as it is written, starting with those that were planned.
        context.mark_unused(int(_GROWTH * self.reply_bytes * prediction.spec.size.pixels))
        with context.timed("encode"):
            return self.write(prediction, *arrays)


def encoder(
    arrays: tuple[OutputArray, ...], parts: Callable[..., Iterable[Part]], **details: Any
) -> Writer[bytes]:
    """A writer of bytes. `parts` takes what `Writer.write` takes; `details` are its other fields."""

    def write(prediction: Prediction, *values: Array) -> bytes:
        return _join(parts(prediction, *values), prediction.context)

    return Writer(arrays, write, **details)


def _join(parts: Iterable[Part], context: RequestContext) -> bytes:
    reply = io.BytesIO()
    for part in parts:
        # A copy holds the GIL, so a large part is copied in steps.
        for start in range(0, len(part), 4 * MB):
            piece = memoryview(part)[start : start + 4 * MB]
            context.reserve(int(_GROWTH * len(piece)) + 1)
            reply.write(piece)
    return reply.getvalue()
