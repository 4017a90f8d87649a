"""Bounds on the time and memory that reading a file's header may take, and its errors."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from segserve.errors import DamagedImage, OverLimit, SegserveError
from segserve.work import Work

MOST_READS = 300_000
_FREE_BYTES = 1 << 18  # An ordinary header is smaller than this, and needs no reservation.
_COPIES, _BYTES_PER_READ = 3, 64  # Pillow keeps what it reads, with this overhead.


def damaged(name: str, cause: object) -> DamagedImage:
    return DamagedImage(f"the {name} file is damaged or cut short ({cause}); send the whole file")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report whatever a library raises about a file's bytes as damage to the file."""
    try:
        yield
    except (SegserveError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise OverLimit("image_too_large", f"{error} Send a smaller image.") from None
    except Exception as error:  # Pillow's plugins raise a dozen types.
        raise damaged(name, error.__cause__ or error) from None


class MeteredFile(io.BytesIO):
    """A file for Pillow's header parsers, which would search any amount of junk a byte at a time."""

    def __init__(self, data: bytes, name: str, context: Work) -> None:
        super().__init__(data)
        self._format, self._context = name, context
        self._reads = self._unreserved = 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._reads += 1
        self._unreserved += _COPIES * len(data) + _BYTES_PER_READ
        if self._unreserved > _FREE_BYTES:
            if self._reads > MOST_READS:
                raise damaged(self._format, f"no picture starts in its first {self.tell()} bytes")
            self._context.reserve(self._unreserved)
            self._unreserved = 0
        return data
