"""What one frame of a video or a stream leaves for the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from segserve.imaging.arrays import Array
from segserve.scheduling.memory import MemoryBudget


@dataclass(frozen=True)
class Carried:
    """The arrays that a frame leaves. They suit only a frame that has the same `key`."""

    key: Hashable
    arrays: dict[str, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class FrameState:
    """The state of one video or one connection. Give it to the request of each of its frames.

    Where `Predictor.needs_order` says so, a frame must end before the next one starts. A frame that
    fails leaves the state as it was. The state counts in the memory budget for as long as it is alive.
    """

    def __init__(self) -> None:
        self._carried = Carried(None)

    def for_frame(self, key: Hashable) -> Carried:
        """A copy for one frame to read and replace arrays in. After a change of key it is empty."""
        return Carried(key, dict(self._carried.arrays) if key == self._carried.key else {})

    def keep(self, carried: Carried, memory: MemoryBudget) -> None:
        """Take what a finished frame leaves."""
        memory.add_resident(carried, carried.nbytes)
        self._carried = carried
