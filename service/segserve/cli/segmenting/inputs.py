"""Which files `segserve segment` reads, which shard takes each, and where its result goes."""

import mimetypes
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from segserve.cli.segmenting import ledger
from segserve.formats.signature import is_result
from segserve.imaging.io.formats import has_image_suffix, looks_like_image
from segserve.system.files import walk
from segserve.system.on_disk import DiskMap, DiskSet
from segserve.video.containers import has_video_suffix, is_video, looks_like_video


@dataclass(frozen=True)
class Destination:
    """An image and its result."""

    image: Path
    name: Path
    """The image's path within its input folder."""
    turn: int
    """Decides which shard takes the image."""
    result: Path


@dataclass(frozen=True)
class Shard:
    """One of several runs that share out the images."""

    place: int
    total: int

    def holds(self, turn: int) -> bool:
        return turn % self.total == self.place


@dataclass(frozen=True)
class Input:
    """An image, before its result has a name."""

    image: Path
    name: Path
    turn: int


class Inputs:
    """The images that a command names. An earlier run's results are not among them.

    Images take turns within their own folder, and those that cannot be read take theirs too. So
    machines that can read different files still agree on each image's shard and on its name.
    """

    def __init__(
        self, paths: Iterable[Path], out: Path, takes_videos: bool = False, is_listed: bool = False
    ) -> None:
        """A folder gives its images, or its videos if it `takes_videos`."""
        self._takes_videos = takes_videos
        self.is_listed = is_listed
        """Whether the paths come from a list, which may name the files of a whole tree."""
        self._out = out.resolve()
        named = DiskMap[Path]()
        self._folders = DiskMap[int]()
        """Each folder's position among the paths."""
        self._real_folders = DiskSet()
        outs = {self._out, _absolute(out)}
        for path in map(_absolute, paths):
            # A list that `find` makes again, to resume a run, also has that run's results.
            if is_listed and any(map(path.is_relative_to, outs)) and _is_result_file(path):
                continue
            if named.add(path, path) and _is_meant_as_folder(path):
                self._folders[path] = len(named)
                self._real_folders.add(Path(os.path.realpath(path)))
        self.unlisted = DiskMap[tuple[Path, OSError]]()
        """The folders that cannot be read."""
        self.images = DiskMap[Input]()
        self.videos = DiskSet()
        """Those of `images` that are videos."""
        self._identities = DiskSet()
        self._shared: tuple[str, ...] = ()
        """The parts of the deepest folder that holds every image."""
        for position, path in enumerate(named):
            for found in self._named_by(path, position):
                self._add(found, takes_videos or (found.image in named and is_video(found.image)))

    def _add(self, found: Input, as_video: bool) -> None:
        if not self.images.add(found.image, found):
            return
        if as_video:
            self.videos.add(found.image)
        self.protect(found.image)
        if len(self.images) == 1:
            self._shared = found.image.parent.parts
        while found.image.parts[:-1][: len(self._shared)] != self._shared:
            self._shared = self._shared[:-1]

    @property
    def is_one_image(self) -> bool:
        return len(self.images) == 1 and not self.videos

    def targets(
        self, folder: Path, suffix: str, keep_ending: bool = False, video_suffix: str = ""
    ) -> Iterator[Destination]:
        """Each result goes into `folder`, under the shortest name that no other image wants."""

        def choices(found: Input) -> list[tuple[str, str]]:
            name, longest = str(found.name), self._longest_name(found.image)
            # The names in one file of annotations must all lead from one root to their images.
            if keep_ending and self.is_listed and not self._folders:
                name = longest
            ending = video_suffix if video_suffix and found.image in self.videos else suffix
            whole = [(name, name + ending), (longest, longest + ending)]
            short = (name, name.removesuffix(found.name.suffix) + ending)
            return whole if keep_ending else [short, *whole]

        wanted, contested = DiskSet(), DiskSet()
        for found in self.images:
            for result in {result.lower() for _, result in choices(found)}:
                if not wanted.add(result):
                    contested.add(result)
        for found in self.images:
            own = choices(found)
            name, result = next((c for c in own if c[1].lower() not in contested), own[-1])
            yield Destination(found.image, Path(name), found.turn, folder / result)

    def _longest_name(self, image: Path) -> str:
        if self._shared:
            return os.sep.join(image.parts[len(self._shared) :])
        # On Windows, the images may be on several drives.
        return os.sep.join([image.drive.strip(":\\"), *image.parts[1:]]).lstrip(os.sep)

    def protect(self, path: Path) -> None:
        """Count a file as an input, which no result may replace."""
        identity = _identity(path)
        if identity:
            self._identities.add(identity)

    def includes(self, path: Path) -> bool:
        """Whether a file is an image that was named, or a photo or video anywhere in an input folder."""
        identity = _identity(path)
        if identity and identity in self._identities:
            return True
        # An output folder within an input folder is not listed, but it may hold photos too.
        return (
            path.is_file()
            and self.is_in_folder(path.resolve())
            and (looks_like_image(path) or looks_like_video(path))
            and not _is_earlier_result(path)
        )

    def is_in_folder(self, real: Path) -> bool:
        return any(folder in self._real_folders for folder in real.parents)

    def folder_of(self, image: Path) -> Path:
        """The first of the named folders that holds an image, or else the image's own."""
        named = (folder for folder in image.parents if folder in self._folders)
        return min(named, key=lambda folder: self._folders[folder], default=image.parent)

    def _named_by(self, path: Path, position: int) -> Iterator[Input]:
        if not os.path.isdir(path):
            yield Input(path, Path(path.name), position)
            return
        base = path.parent if len(self._folders) > 1 else path
        real = path.resolve()
        inner = path / self._out.relative_to(real) if real in self._out.parents else None
        mixed = self._out == real or self._out in real.parents
        is_input = looks_like_video if self._takes_videos else _is_meant_as_image
        for parent, names in walk(path):
            if inner and parent.is_relative_to(inner):
                continue
            if isinstance(names, OSError):
                self.unlisted[parent] = parent, names
                continue
            # Folders start at different turns, or a shard could get the first image of each.
            turn = position + _scatter("/".join(parent.relative_to(path).parts))
            for image in (parent / name for name in names):
                if not is_input(image) or (mixed and _is_earlier_result(image)):
                    continue
                if has_image_suffix(image) or has_video_suffix(image):
                    yield Input(image, image.relative_to(base), turn)
                    turn += 1
                else:  # Only its bytes show that it is an image, and not every machine may see them.
                    yield Input(image, image.relative_to(base), _scatter(image.name))


def _absolute(path: Path) -> Path:
    """Links keep their names, but `link/..` is the folder above the link's target."""
    above = next((part for part in (path, *path.parents) if part.name == os.pardir), None)
    if above and os.path.realpath(above) != os.path.realpath(os.path.abspath(above)):
        path = Path(os.path.realpath(above), path.relative_to(above))
    return Path(os.path.abspath(path))


def _scatter(name: str) -> int:
    """A number that is the same on every machine. That of the empty name is 0."""
    return zlib.crc32(os.fsencode(name))


def _is_meant_as_folder(path: Path) -> bool:
    """A folder that is missing on this machine must not change the names of the others' results."""
    is_named_as_file = has_image_suffix(path) or has_video_suffix(path)
    return os.path.isdir(path) or not (os.path.exists(path) or is_named_as_file)


def _is_meant_as_image(path: Path) -> bool:
    """A file that cannot be read counts, and so fails, unless its name says that it is no image."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return False
        if not has_image_suffix(path):
            path.open("rb").close()
    except OSError:
        is_known = path.suffix.lower() in mimetypes.types_map or has_video_suffix(path)
        return has_image_suffix(path) or not is_known
    return looks_like_image(path)


def _is_result_file(path: Path) -> bool:
    return os.path.isfile(path) and _is_earlier_result(path)


def _is_earlier_result(path: Path) -> bool:
    """The mark also covers pictures that have no record, such as those saved from Python."""
    if is_result(path):
        return True
    try:
        origin = ledger.last_origin(path)
        # An editor drops the mark. Once its image is gone, though, a new photo may have this name.
        return bool(origin and (origin.find_image(path) or ledger.entry_of(path)))
    except OSError:  # The file is then an input, and its fault is reported with it.
        return False


def _identity(path: Path) -> str | None:
    try:
        info = path.stat()
    except OSError:
        return None
    if not info.st_ino:  # Some network drives on Windows do not number their files.
        return os.path.normcase(os.path.realpath(path))
    return f"{info.st_dev} {info.st_ino}"
