"""What a result was made from, so that --skip-existing keeps only those that this run would make.

The stamp is an extended attribute of the file. It takes its name with the file, and leaves nothing
else in the output folder.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from segserve.errors import SetupError
from segserve.models.fingerprint import sha256_of
from segserve.models.model import Model
from segserve.options import Options

_ATTRIBUTE = "user.segserve"


class Stamps:
    """Stamps the results of one model with one set of options."""

    def __init__(self, model: Model, options: Options, annotations: str | None) -> None:
        self._recipe = (
            f"{model.fingerprint} {annotations} {options.model_dump_json(exclude_defaults=True)}"
        )
        if options.background_image:
            self._recipe += sha256_of(options.background_image)

    def of(self, image: Path) -> str:
        return hashlib.sha256(f"{self._recipe} {sha256_of(image)}".encode()).hexdigest()

    def write(self, image: Path, result: Path) -> None:
        stamp(result, self.of(image))

    def is_current(self, image: Path, result: Path) -> bool | None:
        """None for a result with no stamp. One that is stale and has been edited since is refused."""
        made_from, content = _stamp_of(result)
        if not content:
            return None
        if not image.is_file() or made_from == self.of(image):
            return image.is_file()
        if content != sha256_of(result):
            raise SetupError(
                f"{result} was made with another model, other options or another image, and has been "
                "edited since; move it away, or choose another -o"
            )
        return False


def stamp(result: Path, made_from: str = "") -> None:
    with suppress(OSError, AttributeError):  # Not every system has extended attributes.
        os.setxattr(result, _ATTRIBUTE, f"{made_from} {sha256_of(result)}".encode())


def _stamp_of(result: Path) -> tuple[str, str]:
    """What it was made from, and the hash that it then had. Both are empty if it has no stamp."""
    try:
        made_from, _, content = os.getxattr(result, _ATTRIBUTE).decode().partition(" ")
    except (OSError, AttributeError):
        return "", ""
    return made_from, content


def refuse_to_lose(old: Path, new: Path) -> None:
    """Annotations are made and corrected by hand, so only our own untouched ones are replaced."""
    if old.is_file() and sha256_of(old) not in (_stamp_of(old)[1], sha256_of(new)):
        raise SetupError(
            f"{old} may hold somebody's work, since segserve did not write it or it has been edited; "
            "move it away, or choose another -o"
        )
