"""Downloads from the Hugging Face hub: an ONNX file, its weights and its configs."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from segserve.errors import SetupError, quoted
from segserve.models.configs import serve
from segserve.models.manifest import COMPANIONS, READERS, SAM_FILES
from segserve.runtime.graph import files
from segserve.tools.install import sources

if TYPE_CHECKING:
    from segserve.tools.install.hub_repository import Repository

# This reads hf:a/b, hf:a/b@v1, hf:a/b@refs/pr/2/c.onnx, and hf:a/b/c.onnx@v1.
_ADDRESS = re.compile(
    r"hf:/*(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/[^/]+|[^/]+))?"
    r"(/(?P<file>.+?)((?<=\.onnx)@(?P<late>.+))?)?/?",
    re.IGNORECASE,
)
_USUAL_FILES = ("model.onnx", "onnx/model.onnx", "end2end.onnx")
_COMPANIONS = (*READERS, *COMPANIONS.values(), *serve.FILES, "README.md", "LICENSE")


@dataclass(frozen=True)
class Address:
    """hf:OWNER/REPO[@REVISION][/FILE]."""

    repo: str
    revision: str
    file: str | None

    @staticmethod
    def parse(source: str) -> "Address":
        if not (found := _ADDRESS.fullmatch(source)):
            raise SetupError(f"{quoted(source)} is not hf:OWNER/REPO[@REVISION][/FILE]")
        return Address(found["repo"], found["revision"] or found["late"] or "main", found["file"])

    @property
    def path(self) -> str:
        """What a model's name is taken from."""
        return f"{self.repo}/{(self.file or 'model.onnx').removeprefix('onnx/')}"


def is_address(source: str) -> bool:
    return source.lower().startswith("hf:")


def download(address: Address, folder: Path) -> Path:
    """Returns the ONNX file or archive, with what belongs to it laid out beside it."""
    from segserve.tools.install.hub_repository import Repository  # Its import takes half a second.

    repository, path = Repository(address.repo, address.revision), folder / "model.onnx"
    if not address.file and (pair := _sam_among(repository.files or [])):
        for name, file_name in zip(pair, SAM_FILES, strict=True):
            repository.fetch(name, folder / file_name)
            _fetch_the_rest(repository, name, folder / file_name)
        return folder
    candidates = [address.file] if address.file else _onnx_among(repository.files, address)
    if not (found := next((name for name in candidates if repository.fetch(name, path)), None)):
        raise repository.lacks(address.file)
    if not found.lower().endswith(".onnx"):
        return path
    _fetch_the_rest(repository, found, path)
    return path


def _sam_among(listed: list[str]) -> list[str] | None:
    pairs = ([f"{home}{name}" for name in SAM_FILES] for home in ("", "onnx/"))
    return next((pair for pair in pairs if set(pair) <= set(listed)), None)


def _fetch_the_rest(repository: "Repository", name: str, path: Path) -> None:
    """A graph's weight files and configs."""
    home, folder = PurePosixPath(name).parent, path.parent
    for location in files.external_files(path):
        if not repository.fetch(str(home / location), sources.inside(folder, location)):
            raise repository.lacks(str(home / location))
    for companion in _COMPANIONS:
        places = dict.fromkeys((str(home / companion), companion))
        any(repository.fetch(place, folder / companion) for place in places)


def _onnx_among(listed: list[str] | None, address: Address) -> list[str]:
    if listed is None:
        return list(_USUAL_FILES)
    found = [name for name in listed if name.lower().endswith(".onnx")]
    if usual := [name for name in _USUAL_FILES if name in found] or (
        found if len(found) == 1 else []
    ):
        return usual[:1]
    if found:
        raise SetupError(
            f"{address.repo} has several ONNX files ({', '.join(found[:20])}); choose one, as in "
            f"hf:{address.repo}/{found[0]}"
        )
    raise SetupError(
        f"{address.repo} has no ONNX file; export one with optimum-cli export onnx --model "
        f"{address.repo} --task semantic-segmentation FOLDER, and add that folder"
    )
