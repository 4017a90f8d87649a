"""Config files whose names are nearly right. Each is read, or reported; none is passed over."""

import re
from collections.abc import Iterable
from pathlib import Path

_NUMBERED_COPY = re.compile(r" ?\(\d+\)|\.\d+$")  # A browser's "serve (1).yaml"; wget's ".1".
_OTHER_COPY = re.compile(r"^copy of |( - [^.]+| copy[ \d]*|[ _-]\d+)(?=\.)|\.(rtf|docx?|html?|md)$")
# A folder may also hold thousands of photos, and this quick test spares them the others.
_MAY_BE_CONFIG = re.compile(
    "ya?ml|json|serve|deploy|inference|config|pipeline|model", re.IGNORECASE
)
_LIKELY_NAMES = {
    "serve.yaml": (
        *("serve", "serve.txt", "serve.json", "serve.toml", "serve.ini", "serve.conf", "serve.cfg"),
        *("segserve.yaml", "segserve.json", "segserve.toml"),
    ),
    "deploy.yaml": ("deploy", "deploy.txt"),
}


def tidied(name: str) -> str:
    """The name without what Windows and macOS hide: its case, Notepad's .txt, a second ending."""
    name = re.sub(r"\s+(?=\.)", "", name.strip().lower())
    return re.sub(r"(\.(ya?ml|json))(\.(ya?ml|json|txt))+$", r"\1", name)


def first_file(folder: Path, names: Iterable[str]) -> Path | None:
    """The file for the first of these names that the folder has."""
    listed = {path: tidied(path.name) for path in _candidates(folder)}
    for name in names:
        for path in (folder / name, *(path for path in listed if listed[path] == name)):
            if path.is_file():
                return path
    return None


def is_like(name: str, config: str) -> bool:
    """Whether a file of this name may be meant as that config."""
    name, config = tidied(name), _one_spelling(config)
    # Ultralytics and OpenVINO write the first two. The marks are those of a file that is set aside.
    if name == "model.yaml" or name.endswith((".xml", "~")) or name.startswith(("_", "#")):
        return False
    name = _one_spelling(_OTHER_COPY.sub("", _NUMBERED_COPY.sub("", name)))
    return name in _LIKELY_NAMES.get(config, ()) or _within_one_slip(name, config)


def near_miss(folder: Path, config: str) -> str | None:
    """What is wrong, if a file that may be meant as this config is not the one that is read."""
    read = first_file(folder, _spellings(config))
    for path in _candidates(folder):
        if path == read or not is_like(path.name, config):
            continue
        if not read and tidied(path.name) == config:
            return (
                f"{path.name} is a folder, or a link that leads nowhere; put the file itself there"
            )
        if not read and path.is_file():
            return f"{path.name} is not read under that name; rename it to {config}, or remove it"
        # Beside the real file, "serve - Copy.yaml" is a backup, but a download may be the newer.
        rival = _one_spelling(_NUMBERED_COPY.sub("", path.name)) == _one_spelling(config)
        if read and rival and path.is_file() and path.read_bytes() != read.read_bytes():
            return f"{read.name} and {path.name} differ; keep one, under the name {config}"
    return None


def _candidates(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _MAY_BE_CONFIG.search(path.name))


def _spellings(config: str) -> list[str]:
    """YAML has two endings, but a model.yaml is another tool's file."""
    both = [config, _one_spelling(config), config.replace(".yaml", ".yml")]
    return [name for name in both if name != "model.yaml"]


def _one_spelling(name: str) -> str:
    return tidied(name).replace(".yml", ".yaml")


def _within_one_slip(typed: str, wanted: str) -> bool:
    """Whether at most one letter is added, lost, changed, or swapped with the next."""
    while typed and wanted and typed[0] == wanted[0]:
        typed, wanted = typed[1:], wanted[1:]
    swapped = typed[1:2] + typed[:1] + typed[2:]
    return wanted in (typed[1:], swapped) or wanted[1:] in (typed, typed[1:])
