"""Classes: their ids, names and colours."""

from collections.abc import Sequence
from dataclasses import dataclass

from segserve.errors import BadOption, quoted, suggest

Color = tuple[int, int, int]


@dataclass(frozen=True)
class Class:
    """A class of a model: its id in masks, its name and its colour."""

    id: int
    name: str
    color: Color


def paddleseg_color(class_id: int) -> Color:
    """Pascal VOC's palette, shifted by one: the bits of id + 1 are dealt to R, G and B."""
    red, green, blue = (
        sum(((class_id + 1) >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8))
        for channel in range(3)
    )
    return red, green, blue


def make_classes(count: int, names: Sequence[str], colors: Sequence[Color]) -> tuple[Class, ...]:
    return tuple(
        Class(
            i, names[i] if names else str(i), colors[i] if i < len(colors) else paddleseg_color(i)
        )
        for i in range(count)
    )


def with_unknown(classes: tuple[Class, ...]) -> tuple[Class, ...]:
    return (*classes, Class(len(classes), "unknown", (0, 0, 0)))


def select(classes: tuple[Class, ...], words: tuple[str, ...]) -> tuple[int, ...]:
    """The ids that these names and numbers mean, in their order."""
    if any(c.name == ", ".join(words) for c in classes):
        words = (", ".join(words),)  # ADE20K has names with commas in them.
    ids: list[int] = []
    for word in words:
        if word.isascii() and word.isdigit():
            found = [int(word)] if len(word) < 9 and int(word) < len(classes) else []
            hint = f"ids run from 0 to {len(classes) - 1}"
        else:
            found = [c.id for c in classes if c.name == word]
            hint = "" if found else suggest(word, (c.name for c in classes))
        if not found:
            raise BadOption(f"classes: unknown class {quoted(word)}; {hint}")
        ids += found
    return tuple(dict.fromkeys(ids))
