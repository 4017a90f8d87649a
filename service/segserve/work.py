"""All that image code needs of a request: its memory, its cancellation and its clock."""

from contextlib import AbstractContextManager
from typing import Protocol


class Work(Protocol):
    """The part of `RequestContext` that knows no scheduler, CPU slot or device."""

    def check_cancelled(self) -> None: ...

    def reserve(self, size: int) -> None: ...

    def reserving(self, size: int) -> AbstractContextManager[None]: ...

    def mark_unused(self, size: int) -> None: ...

    def count_once(self, library: str, size: int) -> None: ...

    def timed(self, stage: str) -> AbstractContextManager[None]: ...
