"""Which format a file is in, and which files in a folder are meant as images."""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from PIL import Image

from segserve.errors import NotAnImage
from segserve.system.files import walk

FORMATS = {
    "JPEG": "PIL.JpegImagePlugin",
    "PNG": "PIL.PngImagePlugin",
    "TIFF": "PIL.TiffImagePlugin",
    "WEBP": "PIL.WebPImagePlugin",
    "AVIF": "PIL.AvifImagePlugin",
    "HEIF": "segserve.imaging.io.heif_plugin",
    "BMP": "PIL.BmpImagePlugin",
    "GIF": "PIL.GifImagePlugin",
    "PPM": "PIL.PpmImagePlugin",
    "JPEG2000": "PIL.Jpeg2KImagePlugin",
}
"""The module that teaches Pillow each format. A file imports them in turn, until one accepts it."""
_GAP = rb"(?:\s|#[^\r\n]*+)++"
NETPBM = re.compile(rb"P(?:[14]%b\d+%b\d+|[2356]%b\d+%b\d+%b(\d{1,5}))\s" % ((_GAP,) * 5))
"""The header of a PBM, PGM or PPM. Its group is the greatest sample."""
HEADER_BYTES = 4096
"""This much of a file's start tells its format."""
_CONTAINERS = {
    "mp4": re.compile(rb"....ftyp|\0...(moov|wide|free|skip)|....mdat", re.DOTALL),
    "matroska": re.compile(rb"\x1a\x45\xdf\xa3"),
    "avi": re.compile(rb"RIFF....AVI ", re.DOTALL),
    "mpegts": re.compile(
        rb"G[\x00-\x1f\x40-\x5f].[\x10-\x3f].{184}(G.{187}){3}|(....G.{187}){4}", re.DOTALL
    ),
}

_DOCUMENTS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF")
_OTHER_SUFFIXES = ".arw .cr2 .cr3 .dcm .dng .ecw .exr .hdr .jxl .nef .orf .pam .raf .rw2 .sid .vrt"
_USUAL_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff")
_GDAL_SIDECARS = (".ovr", ".msk")  # These are TIFFs that belong to the raster beside them.


@cache
def plugin(name: str) -> tuple[Callable[..., Image.Image], Callable[[bytes], Any] | None]:
    """Pillow's opener for one of `FORMATS`, and its test of a file's first bytes."""
    import_module(FORMATS[name])
    return Image.OPEN[name]


def format_of(data: bytes) -> str:
    name = _image_format(data)
    if name:
        return name
    if container_of(data):
        raise NotAnImage(
            "the file is a video, and only an image will do here; send one of its frames"
        )
    what = "the file is not an image that segserve reads" if data else "the file is empty"
    raise NotAnImage(
        f"{what}; send a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF, PPM, PGM or JPEG 2000"
    )


def container_of(data: bytes) -> str | None:
    """FFmpeg's name for a video's container. Only those that hold their own frames are known."""
    for name, start in _CONTAINERS.items():
        # HEIC, AVIF and Canon's raw photos have the same boxes as an MP4.
        if start.match(data) and not _image_format(data) and data[8:12] != b"crx ":
            return name
    return None


def _image_format(data: bytes) -> str | None:
    # AVIF shares its generic brands with HEIF, and "BM" or "P1" starts many a text.
    unconfirmed = {
        "AVIF": b"avi" not in data[8:48],
        "BMP": data[15:18] != bytes(3),
        "PPM": not NETPBM.match(data, 0, HEADER_BYTES),
    }
    for name in FORMATS:
        accepts = plugin(name)[1]
        if accepts and accepts(data[:16]) is True and not unconfirmed.get(name):
            return name
    return None


def has_image_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _USUAL_SUFFIXES or suffix in _all_suffixes()


@cache
def _all_suffixes() -> set[str]:
    """This imports every plugin of Pillow's, which a run on the usual formats is spared."""
    plugin("HEIF")
    known = dict(Image.registered_extensions())
    images = {suffix for suffix, name in known.items() if name not in _DOCUMENTS}
    return images | set(_OTHER_SUFFIXES.split())


def looks_like_image(path: Path) -> bool:
    """An image that is damaged, or in a format that we lack, must be reported and not skipped."""
    if has_image_suffix(path):
        return True
    try:
        with path.open("rb") as file:
            return path.suffix.lower() not in _GDAL_SIDECARS and bool(
                format_of(file.read(HEADER_BYTES))
            )
    except (NotAnImage, OSError):
        return False


def images_in(path: Path) -> list[Path]:
    """A file itself; or, under a folder, what is an image by its name or by its bytes."""
    if not path.is_dir():
        return [path]
    found = []
    for parent, names in walk(path):
        if isinstance(names, OSError):
            raise names
        # A dangling link is kept, so that reading it fails.
        files = (parent / name for name in names)
        found += [f for f in files if (f.is_file() or not f.exists()) and looks_like_image(f)]
    return found
