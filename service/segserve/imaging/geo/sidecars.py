"""Signs that an image has a place on a map, other than a GeoTIFF's tags. This needs no GDAL."""

import os
from pathlib import Path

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
_OTHER_ENDINGS = (".wld", ".tab", ".rpb", "_rpc.txt")
_PLACES = (b"<GeoTransform", b"<GCPList", b"<GeodataXform", b"<NoDataValue")


def places(image: bytes | Path) -> bool:
    """Whether a file has a world file beside it, or another that places it or gives its nodata."""
    if isinstance(image, bytes) or not (ending := image.suffix[1:]):
        return False
    endings = (f".{ending[0]}{ending[-1]}w", f".{ending[:2]}w", f".{ending}w", *_OTHER_ENDINGS)
    # GDAL finds them in any case.
    cases = (case(end) for end in endings for case in (str.lower, str.upper, str.title))
    others = (image.with_name(image.stem + end) for end in cases)
    if any(map(os.path.isfile, others)):
        return True
    about = f"{image}.aux.xml"
    return os.path.isfile(about) and any(map(Path(about).read_bytes().__contains__, _PLACES))


def masks(image: bytes | Path) -> bool:
    return isinstance(image, Path) and os.path.isfile(f"{image}.msk")


def has_geo_box(data: bytes, format: str) -> bool:
    """Whether a JPEG 2000 has a box of GeoJP2 or of GML."""
    return format == "JPEG2000" and (b"uuid" + _GEOJP2 in data or b"lbl gml.data" in data)


def files_of(image: Path) -> list[Path]:
    """Every file beside an image on which its result may depend, in a fixed order."""
    ending = image.suffix[1:]
    worlds = (f".{ending[:1]}{ending[-1:]}w", f".{ending[:2]}w", f".{ending}w")
    names = [image.stem + end for end in (*worlds, *_OTHER_ENDINGS, ".prj")]
    names += [image.name + end for end in (".aux.xml", ".msk")]
    return [image.with_name(name) for name in sorted(set(names)) if image.with_name(name).is_file()]
