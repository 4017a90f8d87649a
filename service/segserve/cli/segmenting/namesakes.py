"""Two runs may each have a 0001.jpg, and the second must not cost the first its result."""

import os
from pathlib import Path

from segserve.cli.segmenting.inputs import Destination, Inputs
from segserve.cli.segmenting.ledger import BACKDROP, Provenance
from segserve.errors import SetupError
from segserve.imaging.geo import sidecars
from segserve.models.fingerprint import sha256_of


def namesake_of(target: Destination, earlier: Provenance, inputs: Inputs) -> Path | None:
    """Where the image of an earlier result was, unless the target is that image or succeeds it.

    An image may be edited, or it may be moved or copied. After both, nothing shows that it is the
    same one.
    """
    image = target.image
    places = earlier.places(target.result)
    other = earlier.find_image(target.result)
    if not other and any(map(inputs.is_in_folder, places)):
        return None  # That image has left one of this run's own folders.
    try:
        if any(os.path.exists(place) and image.samefile(place) for place in places):
            return None
        files = [image, *sidecars.files_of(image)] if image.is_file() else []
        hashes = set(map(sha256_of, files))
    except OSError:  # Such an image fails when it is read, and so replaces nothing.
        return None
    recorded = {value for key, value in earlier.hashes.items() if key.split("/")[0] != BACKDROP}
    return None if hashes and hashes == recorded else other or places[-1]


def refusal(holder: Path, namesake: Path) -> SetupError:
    return SetupError(
        f"{holder} holds the result of another image of the same name, read from {namesake}; "
        "choose another -o, or replace it with --overwrite"
    )
