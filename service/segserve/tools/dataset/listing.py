"""A list of images and their masks, such as PaddleSeg's val.txt."""

import logging
import os
import re
from pathlib import Path

from segserve.errors import SetupError, quoted

log = logging.getLogger(__name__)
_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")
_HEADING = re.compile(r'"?image\w*[\s",;|]+(mask|label)\w*"?', re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")  # Bytes that are not UTF-8 are kept as these.


def read_list(root: Path, listing: Path) -> dict[Path, Path]:
    pairs: dict[Path, Path] = {}
    for number, line in enumerate(_text(listing).splitlines(), 1):
        line = line.strip().rstrip(",; \t")  # A spreadsheet also saves its empty cells.
        if not line or (number == 1 and _HEADING.fullmatch(line)):
            continue
        place = f"{listing}, line {number}"
        image, mask = _pair(root, line, place)
        if pairs.get(image, mask) != mask:
            raise SetupError(f"{place}: {image} already has the mask {pairs[image]}; list it once")
        if image in pairs:
            log.warning("%s: %s is listed again, and counts once", place, image)
        pairs[image] = mask
    if not pairs:
        raise SetupError(f"{listing} is empty; each line names an image and then its mask")
    return pairs


def _text(listing: Path) -> str:
    data = listing.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # PowerShell's > writes UTF-16.
        return data.decode("utf-16", "replace")
    if b"\0" in data:
        raise SetupError(
            f"{listing} is neither a folder of masks nor a text file, in UTF-8, that lists them"
        )
    return data.decode("utf-8-sig", "surrogateescape")


def _pair(root: Path, line: str, place: str) -> tuple[Path, Path]:
    # A name may hold a space too, so the line parts where both halves are files.
    readings = [(line[: gap.start()], line[gap.end() :]) for gap in _SEPARATOR.finditer(line)]
    readings += [(image.strip('"'), mask.strip('"')) for image, mask in readings]
    readings += [(image.replace("\\", "/"), mask.replace("\\", "/")) for image, mask in readings]
    pascal_voc = f"JPEGImages/{line}.jpg", f"SegmentationClass/{line}.png"
    for image, mask in (*readings, pascal_voc):
        if os.path.isfile(root / image) and os.path.isfile(root / mask):
            if (root / image).samefile(root / mask):
                raise SetupError(f"{place}: {root / image} is listed as its own mask")
            return root / image, root / mask
    if _UNDECODED.search(line):
        raise SetupError(f"{place} is not UTF-8 text; save the list in that encoding")
    names = _SEPARATOR.split(line)
    if len(names) == 2:
        first, second = (root / name.strip('"') for name in names)
        missing = second if os.path.isfile(first) else first
        raise SetupError(
            f"{place}: there is no file {missing}; "
            "the first argument is the folder from which the list's paths start"
        )
    raise SetupError(
        f"{place}: {quoted(line)} does not name two files under {root}; "
        "each line names an image and then its mask"
    )
