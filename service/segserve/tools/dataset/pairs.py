"""Finds each image's true mask, in a folder or in a list such as PaddleSeg's val.txt."""

import logging
import os
import re
import shlex
from collections import defaultdict
from pathlib import Path

from segserve.errors import SetupError, quoted
from segserve.imaging.io.formats import images_in
from segserve.tools.dataset import cityscapes
from segserve.tools.dataset.masks import is_jpeg

log = logging.getLogger(__name__)
_MOST_SUFFIXES = 200


def find_pairs(
    images: Path, masks: Path, suffix: str | None, count: int, mapped: bool
) -> dict[Path, Path]:
    """`count` is the number of the model's classes, and `mapped` whether flags renumber the masks."""
    if not masks.exists() and (images / masks).is_file():
        masks = images / masks
    for path in (images, masks):
        if not path.exists():
            raise SetupError(f"{path} does not exist")
    if masks.is_file():
        if suffix:
            raise SetupError(f"--mask-suffix is for a folder of masks, and {masks} is a file")
        return {images: masks} if images.is_file() else _read_list(images, masks)
    if not images.is_dir():
        raise SetupError(f"{images} is not a folder; give two folders, or an image and its mask")

    folders = _Folders(images, masks)
    suffix = suffix or _unasked_suffix(folders, count, mapped)
    pairs = folders.pair(suffix)
    for image, mask in pairs.items():
        if not mask:
            raise SetupError(f"{image} has no mask; {_fix(folders, image, suffix)}")
    if not pairs:
        raise SetupError(f"there are no images in {images}, other than masks")
    return {image: mask for image, mask in pairs.items() if mask}


class _Folders:
    """A folder of images and a folder of masks, which may be the same one."""

    def __init__(self, images: Path, masks: Path) -> None:
        self.images = images
        self.masks = masks
        self.shared = images.samefile(masks)
        inner = masks.resolve() if masks.resolve().is_relative_to(images.resolve()) else None
        self.names = [
            path.relative_to(images)
            for path in images_in(images)
            if self.shared or not (inner and path.parent.resolve().is_relative_to(inner))
        ]
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        """Each mask is here twice: by its whole name, and by its name less the ending."""
        for path in images_in(masks):
            name = path.relative_to(masks)
            self.by_name[str(name)].append(path)
            if name.suffix:
                self.by_name[str(name.with_suffix(""))].append(path)

    def pair(self, suffix: str) -> dict[Path, Path | None]:
        names = self.names
        if self.shared:
            names = [n for n in names if not (n.name.endswith(suffix) or n.stem.endswith(suffix))]
        tail = _shared_tail(names) if suffix else ""
        return {self.images / name: self._mask(name, suffix, tail) for name in names}

    def fits(self, suffix: str) -> bool:
        masks = self.pair(suffix).values()
        return bool(masks) and all(masks)

    def _mask(self, name: Path, suffix: str, tail: str) -> Path | None:
        stem = str(name.with_suffix(""))
        # `segment` writes a.jpg.png where a.jpg and a.bmp would share a mask's name.
        for start in (str(name), stem, stem.removesuffix(tail)):
            found = self.by_name.get(start + suffix, [])
            found = [path for path in found if suffix or path.stem == Path(start).name]
            if found:
                return min(found, key=lambda path: (path.suffix.lower() != ".png", is_jpeg(path)))
        return None


def _shared_tail(names: list[Path]) -> str:
    """The last word of every image's name, which a mask's suffix may replace, as in 7_sat.jpg."""
    matches = [re.search(r"_[A-Za-z][^_]*$", name.stem) for name in names]
    tails = {found[0] if found else "" for found in matches}
    return tails.pop() if len(tails) == 1 else ""


def _unasked_suffix(folders: _Folders, count: int, mapped: bool) -> str:
    if not folders.names:
        raise SetupError(f"there are no images in {folders.images}")
    if folders.shared:
        fix = _suffix_flags(folders) or "--mask-suffix, with what the masks' names end in"
        raise SetupError(f"the images and the masks share a folder; to tell them apart, add {fix}")
    if _shared_tail(folders.names) != cityscapes.IMAGE_SUFFIX or folders.fits(""):
        return ""
    fitting = [suffix for suffix in cityscapes.mask_suffixes(count) if folders.fits(suffix)]
    if mapped and len(fitting) > 1:
        raise SetupError(
            "these masks come in several numberings; name the files whose values your flags mean, "
            f"with {_flags(fitting)}"
        )
    if not fitting:  # The refusal then names the image that lacks the commonest kind of mask.
        return max(
            cityscapes.mask_suffixes(count),
            key=lambda suffix: sum(map(bool, folders.pair(suffix).values())),
        )
    log.info("the masks are Cityscapes' *%s files", fitting[0])
    return fitting[0]


def _fix(folders: _Folders, image: Path, suffix: str) -> str:
    flags = _suffix_flags(folders)
    if flags:
        return f"each image has one with {flags}"
    name = image.relative_to(folders.images).with_suffix("")
    stem = str(folders.masks / name).removesuffix(cityscapes.IMAGE_SUFFIX if suffix else "")
    return (
        f"it would be {stem}{suffix}{'' if '.' in suffix else '.png'}. Say what follows the name "
        "with --mask-suffix, or list the pairs to score: segserve eval ROOT LIST.txt"
    )


def _suffix_flags(folders: _Folders) -> str:
    """The suffixes that give every image a mask."""
    if folders.shared:  # Any file may be a mask, so each word that ends a name is a guess.
        guesses = [".png"]
        for name in folders.names[:20]:
            guesses += [name.stem[gap.start() :] for gap in re.finditer(r"[-_.]", name.stem)]
    else:
        stem = str(folders.names[0].with_suffix(""))
        starts = {stem, stem.removesuffix(_shared_tail(folders.names))}
        guesses = [
            name.removeprefix(start)
            for name, paths in folders.by_name.items()
            for start in starts
            if name.startswith(start) and not name.endswith(paths[0].suffix)
        ]
    # With a digit, the mask of image 10 would pass for that of image 1.
    guesses = [g for g in dict.fromkeys(guesses) if g and not g[0].isdigit()][:_MOST_SUFFIXES]
    fitting = [g for g in sorted(guesses) if folders.fits(g)]
    if folders.shared:  # The images' own suffix fits too, with the roles turned round.
        fitting = [
            g for g in fitting if not any(m and is_jpeg(m) for m in folders.pair(g).values())
        ]
    choice = ", whichever holds the classes that the model predicts" if len(fitting) > 1 else ""
    return _flags(fitting) + choice


def _flags(suffixes: list[str]) -> str:
    # After a space, a suffix that starts with a dash would pass for a flag.
    return " or ".join(
        f"--mask-suffix{'=' if suffix.startswith('-') else ' '}{shlex.quote(suffix)}"
        for suffix in suffixes
    )


_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")
_HEADING = re.compile(r'"?image\w*[\s",;|]+(mask|label)\w*"?', re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")  # Bytes that are not UTF-8 are kept as these.


def _read_list(root: Path, listing: Path) -> dict[Path, Path]:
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
