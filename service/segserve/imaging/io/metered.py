"""Bounds on the time and memory that reading a file's header may take."""

import io

from segserve.context import RequestContext
from segserve.errors import DamagedImage

MOST_READS = 300_000
_FREE_BYTES = 1 << 18  # An ordinary header is smaller than this, and needs no reservation.
_COPIES, _BYTES_PER_READ = 3, 64  # Pillow keeps what it reads, with this overhead.


def damaged(name: str, cause: object) -> DamagedImage:
    return DamagedImage(f"the {name} file is damaged or cut short ({cause}); send the whole file")


class MeteredFile(io.BytesIO):
    """A file for Pillow's header parsers, which would search any amount of junk a byte at a time."""

    def __init__(self, data: bytes, name: str, context: RequestContext) -> None:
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
