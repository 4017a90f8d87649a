"""Image sizes. Their sides are named, because the formats that we read use both orders."""

from collections.abc import Iterator, Sequence
from operator import add
from typing import NamedTuple

MAX_SIDE = 65_535  # This is JPEG's own bound, and it keeps the resampling tables small.


class Size(NamedTuple):
    """A width and a height, in pixels."""

    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def shape(self) -> tuple[int, int]:
        """The sides in NumPy's order."""
        return self.height, self.width

    def scaled(self, factor: float) -> "Size":
        # PaddleSeg rounds half to even, as round() does.
        return Size(max(1, round(self.width * factor)), max(1, round(self.height * factor)))

    def fitted(self, fixed: tuple[int | None, int | None]) -> "Size":
        """With the width and the height that a graph insists on, where it does."""
        return Size(fixed[0] or self.width, fixed[1] or self.height)

    def fits(self, other: "Size") -> bool:
        return self.width <= other.width and self.height <= other.height

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Window(NamedTuple):
    """A rectangle of an image, in pixels from its top left corner."""

    left: int
    top: int
    width: int
    height: int

    @staticmethod
    def of(rows: slice, columns: slice) -> "Window":
        return Window(
            columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
        )

    @staticmethod
    def whole(size: Size) -> "Window":
        return Window(0, 0, *size)

    @staticmethod
    def around(windows: Sequence["Window"]) -> "Window":
        """The smallest window that holds all of these."""
        rows = slice(min(w.top for w in windows), max(w.bottom for w in windows))
        columns = slice(min(w.left for w in windows), max(w.right for w in windows))
        return Window.of(rows, columns)

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def moved(self, across: int, down: int) -> "Window":
        return Window(self.left + across, self.top + down, self.width, self.height)

    def grown(self, margin: int) -> "Window":
        left, top, width, height = self
        return Window(left - margin, top - margin, width + 2 * margin, height + 2 * margin)

    def split(self, most: Size) -> Iterator["Window"]:
        """Its pieces of at most this size, column by column and from the top down."""
        for left in range(self.left, self.right, most.width):
            width = min(most.width, self.right - left)
            for top in range(self.top, self.bottom, most.height):
                yield Window(left, top, width, min(most.height, self.bottom - top))

    def overlap(self, other: "Window") -> "Window | None":
        left, top = max(self.left, other.left), max(self.top, other.top)
        right, bottom = min(self.right, other.right), min(self.bottom, other.bottom)
        return (
            Window(left, top, right - left, bottom - top) if left < right and top < bottom else None
        )

    def within(self, outer: "Window") -> tuple[slice, slice]:
        """Where this lies in an array that holds `outer`."""
        return self.moved(-outer.left, -outer.top).slices


class Margins(NamedTuple):
    """The pixels on each side of a network's input that its output leaves out; negative if it adds."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0

    @property
    def trim(self) -> tuple[int, int]:
        """How many columns and rows the output has fewer than the input."""
        return self.left + self.right, self.top + self.bottom

    @property
    def lead(self) -> tuple[int, int]:
        return self.left, self.top

    @property
    def uncovered(self) -> tuple[int, int]:
        """The columns and the rows of the input that have no result."""
        left, top, right, bottom = (max(0, side) for side in self)
        return left + right, top + bottom


class SizeRule(NamedTuple):
    """The input sizes that a network runs, and the part of its input that its output covers."""

    multiple: int = 1
    below: int = 0
    above: int = 0
    """A side may lie this many pixels below or above a multiple."""
    remainder: int = 0
    """What a side is, beyond a multiple. The original U-Net takes 12 more than a multiple of 16."""
    preferred: tuple[Size, ...] = ()
    """The few sizes to which inputs are padded, where one of them is large enough."""
    margins: Margins = Margins()
    pixel_for_pixel: bool = False
    """Whether the output has a pixel for each one that it covers."""

    def padded(self, size: Size) -> Size:
        """The nearest size that runs and holds this one."""
        size = min(filter(size.fits, self.preferred), key=lambda s: s.pixels, default=size)
        gaps = (0 if self._runs(side) else (self.remainder - side) % self.multiple for side in size)
        return Size(*map(add, size, gaps))

    def covering(self, size: Size) -> Size:
        """The nearest size that runs, and whose output covers this one."""
        return self.padded(Size(*map(add, size, self.margins.uncovered)))

    def _runs(self, side: int) -> bool:
        past = (side - self.remainder) % self.multiple
        return (past <= self.above and side > past) or self.multiple - past <= self.below


def parse_size(value: object) -> Size:
    """Read 512, "512", "640x480" or [640, 480]."""
    sides = value if isinstance(value, list | tuple) else str(value).lower().split("x")
    try:
        numbers = [float(str(side)) for side in sides]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2) or not all(n.is_integer() and 0 < n <= MAX_SIDE for n in numbers):
        raise ValueError(f"give one side, or a width and a height, each from 1 to {MAX_SIDE}")
    return Size(int(numbers[0]), int(numbers[-1]))
