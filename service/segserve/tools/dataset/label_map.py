"""The flags that say which class each value of a mask stands for."""

import re
from dataclasses import dataclass
from itertools import combinations

from segserve.errors import SetupError, quoted, suggest
from segserve.imaging.classes import Class

IGNORED = -1
"""The class id of pixels that no score counts."""
VOID = 255
"""The value that most data sets give to unlabelled pixels."""

_VALUES = re.compile(r"(-?\d{1,10})(?:-(\d{1,10}))?|#([0-9a-f]{6})", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class LabelMap:
    """--label-map, --reduce-zero-label and --ignore-index. Each speaks of the values in the files."""

    ranges: tuple[tuple[range, int], ...]
    """Numbers and their class id, the narrowest range first."""
    colors: dict[int, int]
    reduce_zero: bool
    ignore_index: int | None

    @classmethod
    def parse(
        cls, text: str, reduce_zero: bool, ignore_index: int | None, classes: tuple[Class, ...]
    ) -> "LabelMap":
        ranges, colors = [], []
        for entry in filter(None, map(str.strip, text.split(","))):
            values, _, name = map(str.strip, entry.partition("="))
            found = _VALUES.fullmatch(values)
            if not name or not found:
                raise SetupError(
                    f"--label-map: {quoted(entry)} is not VALUE=CLASS, LOW-HIGH=CLASS or #RRGGBB=CLASS"
                )
            target = _class_id(name, classes, ignore_index)
            if found[3]:
                color = int(found[3], 16)
                colors.append((range(color, color + 1), target))
                continue
            numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
            if not numbers:
                raise SetupError(f"--label-map: {quoted(entry)} must have its lower number first")
            ranges.append((numbers, target))
        if colors and (ranges or reduce_zero):
            raise SetupError("a --label-map of colours goes with no numbers or --reduce-zero-label")
        _check_overlaps(ranges or colors)
        ranges.sort(key=lambda entry: len(entry[0]))
        return cls(tuple(ranges), {c.start: i for c, i in colors}, reduce_zero, ignore_index)

    @property
    def renumbers(self) -> bool:
        return bool(self.ranges) or self.reduce_zero

    def named(self, number: int) -> int | None:
        """The class id that --label-map gives to a number."""
        return next((target for numbers, target in self.ranges if number in numbers), None)

    def class_of(self, number: int, count: int) -> int | None:
        """None where the number stands for none of the model's `count` classes."""
        if number == self.ignore_index:
            return IGNORED
        target = self.named(number)
        if target is not None:
            return target
        if number == VOID and (self.ignore_index is None or (self.reduce_zero and count < VOID)):
            return IGNORED
        if self.reduce_zero and number == 0:
            return IGNORED
        class_id = number - 1 if self.reduce_zero else number
        return class_id if 0 <= class_id < count else None


def _class_id(word: str, classes: tuple[Class, ...], ignore_index: int | None) -> int:
    if re.fullmatch(r"-?\d{1,10}", word, re.ASCII):
        if 0 <= int(word) < len(classes):
            return int(word)
        if int(word) in (VOID, ignore_index):
            return IGNORED
        raise SetupError(
            f"--label-map: there is no class {word}; the model's run from 0 to {len(classes) - 1}"
        )
    ids = [c.id for c in classes if c.name == word]
    if word == "ignore":
        return IGNORED
    if len(ids) > 1:
        raise SetupError(f"--label-map: the classes {ids} are all named {quoted(word)}; give an id")
    if not ids:
        hint = suggest(word, ["ignore", *(c.name for c in classes)])
        raise SetupError(f"--label-map: unknown class {quoted(word)}; {hint}")
    return ids[0]


def _check_overlaps(entries: list[tuple[range, int]]) -> None:
    """A range may lie inside another, as an exception to it."""
    for (one, first), (other, second) in combinations(entries, 2):
        both = range(max(one.start, other.start), min(one.stop, other.stop))
        if both and first != second and (one == other or both not in (one, other)):
            raise SetupError("--label-map gives a value two classes; name each value once")
