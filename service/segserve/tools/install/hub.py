"""Downloads from the Hugging Face hub: an ONNX file, its weights and its configs."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from segserve.configs import serve
from segserve.configs.config import read_json
from segserve.errors import SetupError, quoted
from segserve.models.folder import COMPANIONS, READERS, SAM_FILES
from segserve.runtime.graph import files
from segserve.tools import export_sam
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
_USUAL_PAIRS = [(home + SAM_FILES[0], home + SAM_FILES[1]) for home in ("", "onnx/")]
# The names of a SAM's two graphs differ in these words.
_PAIR_WORDS = (
    ("vision_encoder", "prompt_encoder_mask_decoder"),
    ("image_encoder", "mask_decoder"),
    ("encoder", "decoder"),
)
_SAM_NAME = re.compile(r"/.*sam(?![a-z])", re.IGNORECASE)
_COMPANIONS = (*READERS, *COMPANIONS.values(), *serve.FILES, "README.md", "LICENSE")


@dataclass(frozen=True)
class Address:
    """hf:OWNER/REPO[@REVISION][/FILE]."""

    repo: str
    revision: str
    file: str | None

    @staticmethod
    def parse(source: str) -> "Address":
        found = _ADDRESS.fullmatch(source)
        if not found:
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

    repository = Repository(address.repo, address.revision)
    path = folder / "model.onnx"
    pair = _sam_among(repository.files or [], address.file)
    if pair and _fetch_pair(repository, pair, folder):
        return folder
    candidates = [address.file] if address.file else _onnx_among(repository.files, address)
    found = next((name for name in candidates if repository.fetch(name, path)), None)
    if not found:
        if address.file:
            raise repository.lacks(address.file)
        unlisted = _USUAL_PAIRS if repository.files is None else ()
        if any(_fetch_pair(repository, pair, folder) for pair in unlisted):
            return folder
        raise _without_onnx(repository, address.repo, folder)
    if not found.lower().endswith(".onnx"):
        return path
    _fetch_the_rest(repository, found, path)
    return path


def _sam_among(listed: list[str], chosen: str | None) -> tuple[str, str] | None:
    """An encoder and its decoder: the pair that has the chosen file, else the usual or only one."""
    graphs = [name for name in listed if name.lower().endswith(".onnx")]
    pairs = [
        (name, name.replace(encoder, decoder))
        for name in graphs
        for encoder, decoder in _PAIR_WORDS
        if encoder in name and name.replace(encoder, decoder) in graphs
    ]
    if chosen:
        return next((pair for pair in pairs if chosen in pair), None)
    usual = [pair for pair in _USUAL_PAIRS if pair in pairs]
    if usual:
        return usual[0]
    return pairs[0] if pairs and len(graphs) == 2 else None


def _fetch_pair(repository: "Repository", pair: tuple[str, str], folder: Path) -> bool:
    for name, file_name in zip(pair, SAM_FILES, strict=True):
        if not repository.fetch(name, folder / file_name):
            return False
        _fetch_the_rest(repository, name, folder / file_name)
    return True


def _without_onnx(repository: "Repository", name: str, folder: Path) -> SetupError:
    """The way to export depends on the kind of model, which config.json names."""
    config = folder / "config.json"
    has_config = repository.fetch(config.name, config)
    if repository.files is None and not has_config:
        return repository.lacks(None)
    kind = str(read_json(config).get("model_type")) if has_config else ""
    exporter = "pip install 'segserve[sam]', then run python -m segserve.tools.export_sam"
    if kind in export_sam.MODEL_TYPES:
        fix = f"to export it, {exporter} {name} FOLDER, and then segserve add FOLDER"
    elif kind.startswith(("sam", "edgetam")) or (not has_config and _SAM_NAME.search(name)):
        fix = (
            "add a folder with the encoder and the decoder that its authors' tools export. For a "
            f"SAM or SAM 2 in transformers' format, {exporter} facebook/sam2.1-hiera-tiny FOLDER"
        )
    else:
        fix = (
            f"export one with optimum-cli export onnx --model {name} --task "
            "semantic-segmentation FOLDER, and add that folder"
        )
    return SetupError(f"{name} has no ONNX file; {fix}")


def _fetch_the_rest(repository: "Repository", name: str, path: Path) -> None:
    """A graph's weight files and configs."""
    home, folder = PurePosixPath(name).parent, path.parent
    for location in files.external_files(path):
        if not repository.fetch(str(home / location), sources.inside(folder, location)):
            raise repository.lacks(str(home / location))
    for companion in _COMPANIONS:
        # It lies beside the graph, or else at the repository's root.
        for place in dict.fromkeys((str(home / companion), companion)):
            if repository.fetch(place, folder / companion):
                break


def _onnx_among(listed: list[str] | None, address: Address) -> list[str]:
    if listed is None:
        return list(_USUAL_FILES)
    found = [name for name in listed if name.lower().endswith(".onnx")]
    usual = [name for name in _USUAL_FILES if name in found]
    if usual or len(found) <= 1:
        return (usual or found)[:1]
    raise SetupError(
        f"{address.repo} has several ONNX files ({', '.join(found[:20])}); choose one, as in "
        f"hf:{address.repo}/{found[0]}"
    )
