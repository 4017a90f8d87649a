"""A way to deliver a prediction, with what it costs, so that limits apply before any work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from segserve.imaging.postprocess.prediction import OutputArray, Prediction

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Writer(Generic[T_co]):
    """The arrays that an output needs, the function that encodes them, and its cost."""

    arrays: tuple[OutputArray, ...]
    write: Callable[..., T_co]
    """Takes the `Prediction`, then the values of each of `arrays`."""
    media_type: str = "application/json"
    reply_bytes: float = 0
    """The reply's size for each pixel; zero where it depends on the shapes in the mask."""
    scratch_bytes: float = 0
    """The bytes for each pixel that encoding needs, beside the arrays and the reply."""
    needs_photo: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    """What a protocol says of the reply outside its body. `write` may add to them."""

    @property
    def memory_bytes(self) -> float:
        """The peak for each pixel. A reply is held twice while its parts are joined."""
        arrays = sum(array.pixel_bytes for array in self.arrays)
        return arrays + self.scratch_bytes + 2 * self.reply_bytes

    def __call__(self, prediction: Prediction) -> T_co:
        arrays = prediction.gather(*self.arrays)
        with prediction.context.timed("encode"):
            return self.write(prediction, *arrays)
