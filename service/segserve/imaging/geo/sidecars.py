"""The files beside an image that place it on a map or say where its data is. This needs no GDAL.

GDAL passes over such a file in silence if it cannot parse it. Here it is read, or refused by name.
"""

import codecs
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from segserve.errors import UnsupportedImage
from segserve.imaging.geo import listing

DRIVERS = {
    "JPEG": "JPEG",
    "PNG": "PNG",
    "JPEG2000": "JP2OpenJPEG",
    "BMP": "BMP",
    "GIF": "GIF",
    "PPM": "PNM",
    "WEBP": "WEBP",
    "TIFF": "GTiff",
}
"""GDAL's name for each format of which it reads a georeference."""

DERIVED = (".ovr", ".aux.xml", ".msk", ".msk.ovr")
"""A GIS adds these to a file's name for its overviews, its statistics and its mask."""

_GEOJP2 = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_READ_BY_GDAL = (".tab", ".rpb", "_rpc.txt", ".rpc")
_WORLD_ENDINGS = {"tif": [".tiffw"], "tiff": [".tifw"], "jpg": [".jpegw"], "jpeg": [".jpgw"]}
_PLACES = ("GeoTransform", "GCPList", ".//GeodataXform", "Metadata[@domain='RPC']")
_ANY_ENDING = re.compile(
    r"((wx?|\.wld|\.prj)(\.txt)?|\.tab|\.rpb|_rpc\.txt|\.rpc|\.aux\.xml|\.msk)$", re.IGNORECASE
)
"""Every name that `_found` looks for ends so."""


class UnreadSidecar(Exception):
    """A file that should place the image does not. Results that need no place can still be made."""


@dataclass(frozen=True)
class Auxiliary:
    """What GDAL's .aux.xml says of an image."""

    path: Path | None = None
    places: bool = False
    has_crs: bool = False
    masks: bool = False
    """Whether it gives a colour, and not one value, as nodata."""
    nodata: float | None = None
    roles: dict[int, str] = field(default_factory=dict)
    """Such as Red or Alpha, for bands counted from 0."""


@dataclass(frozen=True)
class Sidecars:
    """The files beside one image. An upload has none."""

    world: Path | None = None
    projection: Path | None = None
    other_place: Path | None = None
    """A MapInfo table or a file of RPCs, which only GDAL reads."""
    mask: Path | None = None
    auxiliary: Auxiliary = Auxiliary()

    @staticmethod
    def of(image: bytes | Path) -> "Sidecars":
        if isinstance(image, bytes):
            return Sidecars()
        first = {kind: paths[0] for kind, paths in _found(image).items() if paths}
        return Sidecars(
            first.get("world"),
            first.get("projection"),
            first.get("other_place"),
            first.get("mask"),
            _auxiliary(first["auxiliary"], image) if "auxiliary" in first else Auxiliary(),
        )

    @property
    def places(self) -> bool:
        return bool(self.world or self.other_place or self.auxiliary.places)

    @property
    def masks(self) -> bool:
        return bool(self.mask or self.auxiliary.masks)


def files_of(image: Path) -> list[Path]:
    """Every file beside an image on which its result may depend, in a fixed order."""
    return sorted({path for paths in _found(image).values() for path in paths})


def has_geo_box(data: bytes, format: str) -> bool:
    """Whether a JPEG 2000 has a box of GeoJP2 or of GML."""
    return format == "JPEG2000" and (b"uuid" + _GEOJP2 in data or b"lbl gml.data" in data)


def read_text(path: Path) -> str:
    """Windows programs save text with a byte order mark, and often as UTF-16."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UnreadSidecar(f"{path.name} cannot be read ({error.strerror}); mend it") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def read_world_file(path: Path) -> tuple[float, ...]:
    """The affine transform of pixels' corners, in the order of rasterio's coefficients."""
    # Some locales write a decimal comma, and DOS ends a text with Ctrl-Z.
    text = read_text(path).rstrip("\0\x1a")
    # Where each number has a line, a space inside a line separates thousands, and is refused.
    lines = [line for line in text.splitlines() if line.strip()]
    words = lines[:6] if len(lines) >= 6 else text.split()
    try:
        if any("," in word for word in words) and any("." in word for word in words):
            _check_decimal_commas(words)
        a, d, b, e, x, y = (float(word.replace(",", ".")) for word in words)
        if not all(map(math.isfinite, (a, d, b, e, x, y))) or a * e == b * d:
            raise ValueError
    except ValueError:
        raise UnreadSidecar(
            f"the world file {path.name} does not hold the six numbers of a grid; mend or remove it"
        ) from None
    # The file gives the centre of the first pixel.
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2


def _check_decimal_commas(words: list[str]) -> None:
    """Beside numbers with a decimal point, 500,000 could be five hundred or half a million."""
    if any(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", word.strip()) for word in words):
        raise ValueError


def _found(image: Path) -> dict[str, list[Path]]:
    """The files of each kind, in any letter case, with the likeliest first."""
    ending = image.suffix[1:]
    worlds = [f".{ending[0]}{ending[-1]}w", f".{ending[:2]}w", f".{ending}w"] if ending else []
    worlds += _WORLD_ENDINGS.get(ending.lower(), ())
    worlds += [f"{world}x" for world in worlds]  # ArcGIS's georeferencer writes these.

    def as_typed(*endings: str) -> list[str]:
        """People keep the image's own ending in the name, and Notepad adds one."""
        starts, added = (image.stem, image.name), ("", ".txt")
        return [start + end + more for more in added for start in starts for end in endings]

    names = {
        "world": as_typed(*worlds, ".wld"),
        "projection": as_typed(".prj"),
        "other_place": [image.stem + end for end in _READ_BY_GDAL],
        "auxiliary": [f"{image.name}.aux.xml"],
        "mask": [f"{image.name}.msk"],
    }
    folder = image.parent.absolute()
    listed = listing.spellings_in(folder, _ANY_ENDING)

    def existing(names: Sequence[str]) -> list[str]:
        return [name for name in names if os.path.lexists(os.path.join(folder, name))]

    def spellings(name: str) -> list[Path]:
        # A folder may not be listed, or its listing may be old, so the usual spellings are tried.
        usual = [name, image.stem + name.removeprefix(image.stem).upper()]
        found = existing(listed(name)) or existing(usual)[:1]
        exact = [other for other in found if other.startswith(image.stem)]
        own = exact or [other for other in found if not _is_a_twins(other, image)]
        return [image.with_name(other) for other in own]

    return {kind: [path for name in names[kind] for path in spellings(name)] for kind in names}


def _is_a_twins(sidecar: str, image: Path) -> bool:
    """Where scan.png lies beside SCAN.png, each has only the files that spell its own name."""
    stem = sidecar[: len(image.stem)]
    endings = (image.suffix, image.suffix.lower(), image.suffix.upper())
    twins = (image.with_name(stem + ending) for ending in endings)
    return any(twin.exists() and not twin.samefile(image) for twin in twins)


def _auxiliary(path: Path, image: Path) -> Auxiliary:
    try:
        found = _parsed_auxiliary(path)
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise UnsupportedImage(
            f"{path.name}, beside the image, cannot be read ({error}); mend or remove it"
        ) from None
    proper = Path(f"{image}.aux.xml")
    if (found.places or found.has_crs or found.masks) and not proper.is_file():
        raise UnsupportedImage(
            f"{path.name}, beside the image, is misnamed for GDAL; rename it to {proper.name}"
        )
    return found


def _parsed_auxiliary(path: Path) -> Auxiliary:
    text = path.read_text("utf-8-sig", errors="replace").strip()
    if not text:
        return Auxiliary()
    root = ElementTree.fromstring(text)
    transform = root.findtext("GeoTransform")
    if transform is not None and len([float(number) for number in transform.split(",")]) != 6:
        raise ValueError("its GeoTransform is not six numbers")
    bands = {int(band.get("band", 1)) - 1: band for band in root.iter("PAMRasterBand")}
    values = {float(band.findtext("NoDataValue", "nan")) for band in bands.values()}
    values = {value for value in values if not math.isnan(value)}
    masks = root.find("Metadata/MDI[@key='NODATA_VALUES']") is not None
    if len(values) > 1 and not masks:
        raise ValueError("its bands have different nodata values")
    roles = {index: band.findtext("ColorInterp") for index, band in bands.items()}
    return Auxiliary(
        path,
        places=any(root.find(place) is not None for place in _PLACES),
        has_crs=bool(root.findtext("SRS")),
        masks=masks,
        nodata=values.pop() if values and not masks else None,
        roles={index: role for index, role in roles.items() if role},
    )
