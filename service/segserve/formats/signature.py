"""The mark in every picture that we write, by which a later run tells results from inputs."""

from mmap import ACCESS_READ, mmap
from pathlib import Path

from PIL import ExifTags

from segserve.imaging.io import tiff_directories

SIGNATURE = "segserve result"
_ENDS = 128  # A PNG and a JPEG have it this near their start, and a WebP this near its end.


def is_result(path: Path) -> bool:
    try:
        with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            if SIGNATURE.encode() in data[:_ENDS] + data[-_ENDS:]:
                return True
            tags = tiff_directories.directory(data) if tiff_directories.is_tiff(data) else {}
            return bool(tags.get(ExifTags.Base.Software) == SIGNATURE)
    except Exception:  # The file is then an input, and its fault is reported with it.
        return False
