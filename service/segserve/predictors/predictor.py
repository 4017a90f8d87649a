"""The one interface between a model and the task that runs a request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from segserve.context import RequestContext
from segserve.errors import AmbiguousModel, BadOption, quoted
from segserve.formats import outputs
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.io.bands import BandSelection
from segserve.imaging.io.source import Source
from segserve.options import Options, Output, Task, options_of
from segserve.predictors import placement
from segserve.predictors.frame_state import Carried
from segserve.predictors.image_input import ImageInput
from segserve.results import Prediction
from segserve.results.semantic import Layer
from segserve.results.spec import Spec
from segserve.runtime.image_network import ImageNetwork
from segserve.runtime.network import Network
from segserve.settings import Settings

Progress = Callable[[int, int], None]
"""Takes the number of pixels that are done, and the total."""


@dataclass(frozen=True)
class Streaming:
    """What a predictor must know to give its result a block at a time."""

    writer_bytes: Callable[[Spec], tuple[float, float]]
    """For each pixel of a block: the bytes of its arrays, and of the writer's scratch space."""
    capacity: float
    progress: Progress


@dataclass(frozen=True)
class Request:
    """What a predictor plans from. Only the image's header has been read."""

    source: Source
    options: Options
    settings: Settings
    streaming: Streaming | None = None
    digest: Callable[[], bytes] = bytes
    """Gives a hash of the image's content."""
    fits: Callable[["Plan"], bool] = lambda plan: True
    """Whether the budget could hold a plan's whole request, were this the only model and request."""
    carried: Carried | None = None
    """What the last frame left, where the image is a frame of a video or a stream."""


@dataclass
class Decoded:
    """An image's pixels, and where it has data."""

    pixels: Array | None = None
    valid: Array | None = None

    def take(self) -> Array:
        """The pixels, which are then freed as soon as the caller is done with them."""
        pixels, self.pixels = self.pixels, None
        assert pixels is not None
        return pixels


@dataclass(frozen=True)
class Plan:
    """All that the task needs to know of a request's work, before any pixel is decoded."""

    spec: Spec
    window: Window
    """The part of the image that is segmented."""
    selection: BandSelection
    peak_bytes: int
    """The most memory that `predict` takes."""
    predict: Callable[[Decoded, Sequence[Layer], RequestContext], Prediction]
    needs_pixels: bool = True
    streamed: bool = False
    """Whether it reads the image itself, by window. Its peak then covers the whole request."""
    least_decoded: Size | None = None
    """The size to which the decoder may shrink the image."""
    headers: dict[str, str] = field(default_factory=dict)
    state_bytes: int = 0
    """The part of its peak that stays, for the next frame."""


@dataclass(frozen=True, kw_only=True)
class Predictor(ABC):
    """A model's networks, and what their tensors mean."""

    task: ClassVar[Task]
    memory_advice: ClassVar[str] = "send a smaller image"
    """How a request can need less memory."""
    name: str
    classes: tuple[Class, ...]
    has_background: bool
    """Whether class 0 stands for no object."""
    input: ImageInput
    network: ImageNetwork
    ambiguity: str | None = None
    """What the folder leaves open. Until that is settled, every request is refused with this."""

    @property
    def networks(self) -> list[Network]:
        return self.network.opened

    @property
    def resident_bytes(self) -> int:
        return self.network.resident_bytes

    @property
    def outputs(self) -> tuple[Output, ...]:
        """The outputs that it offers, with the default first."""
        return outputs.OF_INSTANCES

    @property
    def multilabel(self) -> bool:
        """Whether its mask has a plane for each class."""
        return False

    @property
    def gives_ids(self) -> bool:
        """Whether the graph may give classes as ids, so that only runs show how many there are."""
        return self.task == "instance"

    @property
    def thresholds_each_class(self) -> bool:
        """Whether its mask comes from a threshold on each score, and not from an argmax."""
        return False

    @property
    def options(self) -> frozenset[str]:
        return options_of(self.task)

    def needs_order(self, options: Options) -> bool:
        """Whether a frame's result depends on the frames before it, so that they run one by one."""
        return bool(options.smooth)

    def check_takes_frames(self) -> None:
        if self.task == "prompted":
            raise BadOption(
                "a prompted model takes only still images, since its prompts would not follow the "
                "object; use a semantic or an instance model"
            )

    def example_options(self, size: Size) -> dict[str, object]:
        """What a request for a made-up photo of this size needs."""
        return {}

    def plan(self, request: Request) -> Plan:
        if self.ambiguity:
            raise AmbiguousModel(f"model {quoted(self.name)}: {self.ambiguity}")
        options, offered = request.options, self.options
        for name in options.changed:
            if name not in offered:
                raise BadOption(f"{name} does not apply to {self._why_not(name)}; leave it out")
        if request.carried:
            self.check_takes_frames()
        elif options.smooth:
            raise BadOption("smooth applies only to a video's frames and to /stream; leave it out")
        if "output" not in options.model_fields_set:
            options = options.model_copy(update={"output": self.outputs[0]})
        return self._plan(replace(request, options=placement.with_crs(options, request.source)))

    def _why_not(self, option: str) -> str:
        return f"this {self.task} model"

    @abstractmethod
    def _plan(self, request: Request) -> Plan: ...
