"""The flags that say how to read a folder of true masks, for `eval` and `check`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from segserve.imaging.classes import Class
from segserve.tools.dataset.label_map import LabelMap
from segserve.tools.dataset.truth import Truth


def add_mask_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mask-suffix", metavar="TEXT", help="what follows an image's name in its mask's")
    add(
        "--label-map",
        action="append",
        metavar="VALUE=CLASS,...",
        help="the class of each number, range or colour in the masks, as in 1-254=1,255=ignore",
    )
    add(
        "--reduce-zero-label",
        action="store_true",
        help="the masks count from 1, and 0 is ignored; for numbers that --label-map does not name",
    )
    add(
        "--ignore-index",
        type=int,
        metavar="ID",
        help="the value of unlabelled pixels (default: 255, unless --label-map names it)",
    )


def truth_from(
    arguments: Namespace, images: Path, masks: Path, classes: tuple[Class, ...]
) -> Truth:
    entries = ",".join(arguments.label_map or ())
    flags = LabelMap.parse(entries, arguments.reduce_zero_label, arguments.ignore_index, classes)
    return Truth.find(images, masks, arguments.mask_suffix, flags, classes)
