"""What one frame of a video or a stream leaves for the next."""

from collections.abc import Callable
from dataclasses import dataclass, field

from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.scheduling.memory import MemoryBudget


@dataclass(frozen=True)
class Carried:
    """The arrays that a frame of this size leaves. The next frame reads them, and replaces them."""

    size: Size
    arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class FrameState:
    """The state of one video or one connection. Give it to the request of each of its frames.

    Where `Predictor.needs_order` says so, a frame must end before the next one starts. A frame that
    fails leaves the state as it was. The state counts in the memory budget for as long as it is alive.
    """

    def __init__(self, claim: Callable[[int], None] = lambda size: None) -> None:
        """`claim` is told how many bytes a frame is going to leave, and may refuse the frame."""
        self.claim = claim
        self._carried: Carried | None = None

    def for_frame(self, size: Size) -> Carried:
        """A copy for one frame to work on. It is empty at first, and after a change of size."""
        last = self._carried
        return Carried(size, dict(last.arrays) if last and last.size == size else {})

    def keep(self, carried: Carried, memory: MemoryBudget) -> None:
        """Take what a finished frame leaves."""
        self._carried = carried
        memory.add_resident(carried, carried.nbytes)
