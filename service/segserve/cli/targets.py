"""Which files `segserve segment` reads, and where the result of each goes."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from segserve.formats.signature import is_result
from segserve.imaging.io.formats import images_in

_RESULT_SUFFIXES = (".png", ".tif", ".jpg", ".webp")


@dataclass(frozen=True)
class Target:
    """An image and its result."""

    number: int
    """From 1, among all the images."""
    name: Path
    """The image's path within its input folder."""
    result: Path


@dataclass(frozen=True)
class Shard:
    """One of several runs that share out the images."""

    place: int
    total: int

    def holds(self, target: Target) -> bool:
        return (target.number - 1) % self.total == self.place


def find_targets(paths: list[Path], out: Path, folder: Path, suffix: str) -> dict[Path, Target]:
    """Each result goes into `folder`, under the shortest of three names that no other image wants.

    The same inputs give the same order and names on every machine, whatever has been written since.
    """
    places = _places(paths, out)
    shared = os.path.commonpath([image.parent for image in places] or [out.absolute()])
    names = {
        image: (str(p.with_suffix(suffix)), f"{p}{suffix}", f"{image.relative_to(shared)}{suffix}")
        for image, p in places.items()
    }
    wanted = Counter(name.lower() for own in names.values() for name in set(own))
    return {
        image: Target(
            number,
            places[image],
            folder / next((n for n in own if wanted[n.lower()] == 1), own[-1]),
        )
        for number, (image, own) in enumerate(names.items(), 1)
    }


def _places(paths: list[Path], out: Path) -> dict[Path, Path]:
    """Each image, with its path within its input folder. An earlier run's results are not images."""
    places: dict[Path, Path] = {}
    several, results = sum(path.is_dir() for path in paths) > 1, out.resolve()
    for path in (Path(os.path.abspath(path)) for path in paths):
        base, real = path if path.is_dir() and not several else path.parent, path.resolve()
        inner = path / results.relative_to(real) if real in results.parents else None
        mixed = results == real or (path.is_dir() and results in real.parents)
        for image in images_in(path):
            if inner and inner in image.parents:
                continue
            if not (mixed and image.suffix in _RESULT_SUFFIXES and is_result(image)):
                places.setdefault(image, image.relative_to(base))
    return places
