"""Refusals of masks, with the flags that fix them.

Values seldom prove what they mean, and a flag that fits them may still give a wrong score. So each
flag comes with the condition under which it is right, and a class that only the user can know is
left as the word CLASS, which is refused if it is pasted unchanged.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from segserve.imaging.classes import paddleseg_color
from segserve.tools.dataset.label_map import IGNORED, VOID, LabelMap
from segserve.tools.dataset.masks import BLANK, is_jpeg, pack

_MOST_SHOWN = 40
_CLEARLY_BETTER = 0.2
_FROM_ONE = "If the labels count from 1, and any 0 marks unlabelled pixels, add --reduce-zero-label"
_CLASS = "where each CLASS is one of the model's ids or names, or ignore"


def pascal_voc_color(number: int) -> int:
    return pack(paddleseg_color(number - 1))


def spans(numbers: Iterable[int]) -> str:
    """Numbers in short, as in 2-5, 9."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return _joined([f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs], ", ")


def for_white(masks: dict[Path, set[int]], flags: LabelMap, count: int) -> str | None:
    """The refusal, if 255 seems to mark objects. Ignoring it would hide every one that was missed."""
    white = [path for path, held in masks.items() if VOID in held]
    if not white or any(masks[path] - {0, VOID} for path in white):
        return None
    numbers = set[int]().union(*masks.values())
    if numbers == {0, VOID}:
        subject = "the masks hold only 0 and 255"
    elif numbers == {0, 1, VOID} and count == 2 and flags.ignore_index != VOID:
        subject = f"some masks hold only 0 and 1, and others, such as {white[0]}, only 0 and 255"
    else:
        return None
    marks = "255=1" if count == 2 else "255=CLASS, where CLASS is the id or name of what it marks"
    flagged = flags.renumbers or flags.ignore_index is not None
    verb = "replace your flags for the masks' values with" if flagged else "add"
    return (
        f"{subject}. If 255 marks the object, {verb} --label-map {marks}. "
        "If it marks unlabelled pixels, map it to ignore"
    )


def for_numbers(masks: dict[Path, set[int]], strays: set[int], flags: LabelMap, count: int) -> str:
    path = next(path for path, held in masks.items() if held & strays)
    numbers = set[int]().union(*masks.values()) - {flags.ignore_index}
    cause = (
        f"masks such as {path} hold the ids [{spans(strays)}], which stand for none of the model's "
        f"classes, 0 to {count - 1}"
    )
    # A number that happens to be a class's id is as much in doubt as the strays, so it is asked too.
    unnamed = [f"{number}=CLASS" for number in sorted(numbers) if flags.named(number) is None]
    table = f"{_label_map(_joined(unnamed))}, {_CLASS}"
    if flags.renumbers:
        return f"{cause}. Name each value as it is in the files, by adding to your flags {table}"
    if _is_soft(numbers):
        edges = f"--label-map 0-127=0,128-255={1 if count == 2 else 'CLASS'}"
        return f"{cause}. If they are black and white with soft edges, add {edges}"
    if is_jpeg(path):
        return f"{cause}. JPEG changes a mask's values; get the masks as PNG"
    fixes = _readings(list(masks.values()), numbers, strays, count)
    last = "Otherwise" if fixes else "Say what each value is:"
    return ". ".join([cause, *fixes, f"{last} add {table}"])


def for_colors(path: Path, colors: set[int], strays: set[int], mapped: bool, count: int) -> str:
    whose = "that --label-map does not name" if mapped else "that are not the model's"
    cause = f"masks such as {path} hold colours {whose}: {_joined(_hex(strays), ', ')}"
    if is_jpeg(path) or len(strays) > max(256, count):
        return f"{cause}. JPEG or a smooth resize blurs a mask's colours; get the original masks"
    fixes = []
    voc = {pascal_voc_color(i): str(i) for i in range(min(count, VOID))}
    voc[pascal_voc_color(VOID)] = "ignore"
    if not mapped and colors <= voc.keys():
        entries = ",".join(f"#{color:06x}={voc[color]}" for color in sorted(colors))
        fixes.append(
            f"If they are Pascal VOC's or LabelMe's, with black as class 0, add --label-map '{entries}'"
        )
    if not mapped and len(strays) == 1 and len(colors) > 1:
        fixes.append(
            "If that colour marks unlabelled pixels, and the others are the model's, "
            f"add --label-map '{_hex(strays)[0]}=ignore'"
        )
    table = _joined([f"{color}=CLASS" for color in _hex(colors)])
    last = "Otherwise" if fixes else "Say what each colour is:"
    return ". ".join([cause, *fixes, f"{last} give --label-map '{table}', {_CLASS}"])


def for_other_numbering(
    pairs: Counter[tuple[int, int]], values: dict[int, int], by_color: bool
) -> str | None:
    """The refusal, if the masks fit the model far better under another numbering of its classes.

    `pairs` counts the pixels of each true and found class, and `values` has each value's class.
    """
    total = sum(pairs.values())
    matched: dict[int, int] = {}
    for (true, found), _ in pairs.most_common():
        if true not in matched and found not in matched.values():
            matched[true] = found
    as_read = sum(pixels for (true, found), pixels in pairs.items() if true == found) / total
    at_best = sum(pairs[pair] for pair in matched.items()) / total
    if at_best < max(0.5, as_read + _CLEARLY_BETTER):
        return None

    def table(classes: Mapping[int, int]) -> str:
        names = {**classes, IGNORED: "ignore"}
        form = "#{:06x}={}" if by_color else "{}={}"
        labelled = sorted(item for item in values.items() if item[0] != BLANK)
        entries = ",".join(form.format(value, names.get(i, i)) for value, i in labelled)
        return f"--label-map '{entries}'" if by_color else _label_map(entries)

    fixes = [f"If that is their numbering, score them with {table(matched)}"]
    from_one = sum(pixels for (true, found), pixels in pairs.items() if true == found + 1) / total
    is_unmapped = all(value == i for value, i in values.items() if i != IGNORED)
    if is_unmapped and from_one > as_read + _CLEARLY_BETTER:
        fixes.insert(0, _FROM_ONE)
    cause = (
        f"the model agrees with the masks on {as_read:.0%} of the pixels, and on {at_best:.0%} "
        "if they number the classes in another way"
    )
    return ". ".join(
        [cause, *fixes, f"If the model is just that poor, score them with {table({})}"]
    )


def _label_map(entries: str) -> str:
    return f"--label-map{'=' if entries.startswith('-') else ' '}{entries}"


def _is_soft(numbers: set[int]) -> bool:
    """Whether there are many greys on the way from black to white, and not a few classes."""
    if not numbers or min(numbers) < 0 or max(numbers) != VOID:
        return False
    return len([number for number in numbers if number >= 128]) > 2 and len(numbers) > 8


def _readings(masks: list[set[int]], numbers: set[int], strays: set[int], count: int) -> list[str]:
    """The usual conventions that would explain these numbers, the likeliest first."""
    void = {VOID} if VOID - 1 not in numbers else set()
    objects = [held & numbers - void - {0} for held in masks]
    found = []
    if strays == {count}:
        found.append(_FROM_ONE)
    if count == 2 and min(numbers) == 0 and (1 in numbers or len(strays) > 1):
        top = max(VOID, *numbers)
        spared = f",{VOID}=ignore" if void & numbers else ""
        fix = (
            "If 0 is the background and each object has a number of its own, "
            f"add --label-map 1-{top}=1{spared}"
        )
        # Objects are numbered from 1 in each mask, whereas a class keeps its number everywhere.
        counted = all(held == set(range(1, len(held) + 1)) for held in objects)
        found.insert(0 if counted else len(found), fix)
    if len(strays) == 1:
        (stray,) = strays
        if count == 2 and numbers - void == {0, stray}:
            found.insert(0, f"If {stray} marks the object, add {_label_map(f'{stray}=1')}")
        # With a class missing, the stray is more likely that class, as in 0, 127 and 255.
        elif numbers >= set(range(count)) or stray in (count, -1):
            flag = _label_map(f"{stray}=ignore")
            found.append(f"If only {stray} marks unlabelled pixels, add {flag}")
    return found


def _hex(colors: set[int]) -> list[str]:
    return [f"#{color:06x}" for color in sorted(colors)]


def _joined(items: list[str], separator: str = ",") -> str:
    if len(items) > _MOST_SHOWN:
        items = [*items[:_MOST_SHOWN], "..."]
    return separator.join(items)
