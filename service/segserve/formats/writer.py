"""A way to deliver a prediction, with what it costs, so that limits apply before any work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from segserve.imaging.prediction import Layer, Prediction

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Writer(Generic[T_co]):
    layers: tuple[Layer, ...]
    write: Callable[..., T_co]
    """Takes the `Prediction`, then an array for each layer."""
    media_type: str = "application/json"
    reply_bytes: float = 0
    """For each pixel. Zero where only the mask's shapes decide it."""
    scratch_bytes: float = 0
    """For each pixel, beside the layers and the reply."""
    needs_photo: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    """What a protocol says of the reply outside its body. `write` may add to them."""

    @property
    def memory_bytes(self) -> float:
        """For each pixel. A reply is held twice while its parts are joined."""
        layers = sum(layer.pixel_bytes for layer in self.layers)
        return layers + self.scratch_bytes + 2 * self.reply_bytes

    def __call__(self, prediction: Prediction) -> T_co:
        arrays = prediction.gather(*self.layers)
        with prediction.progress.stage("encode"):
            return self.write(prediction, *arrays)
