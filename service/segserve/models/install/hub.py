"""Downloads from the Hugging Face hub: an ONNX file, its weights and its configs."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from segserve.errors import SetupError, quoted
from segserve.models.configs import serve
from segserve.models.install import sources
from segserve.models.manifest import READERS
from segserve.runtime.graph import files

# This reads hf:a/b, hf:a/b@v1, hf:a/b@refs/pr/2/c.onnx, and hf:a/b/c.onnx@v1.
_ADDRESS = re.compile(
    r"hf:/*(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/[^/]+|[^/]+))?"
    r"(/(?P<file>.+?)((?<=\.onnx)@(?P<late>.+))?)?/?",
    re.IGNORECASE,
)
_USUAL_FILES = ("model.onnx", "onnx/model.onnx", "end2end.onnx")
_COMPANIONS = (*READERS, "config.json", *serve.FILES, "README.md", "LICENSE")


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


class _KeepTokenOnHub(HTTPRedirectHandler):
    """The hub redirects within itself, which needs the token, and to stores that must not see it."""

    def redirect_request(self, req: Request, *details: Any, **more: Any) -> Request | None:
        following, token = (
            super().redirect_request(req, *details, **more),
            req.get_header("Authorization"),
        )
        if following and token and urlsplit(following.full_url)[:2] == urlsplit(req.full_url)[:2]:
            following.add_unredirected_header("Authorization", token)
        return following


def is_address(source: str) -> bool:
    return source.lower().startswith("hf:")


def download(address: Address, folder: Path) -> Path:
    """Returns the ONNX file or archive, with what belongs to it laid out beside it."""
    listed = None if address.file else _listing(address)
    candidates = [address.file] if address.file else _onnx_among(listed, address)
    path, prefix = folder / "model.onnx", f"{address.repo}/resolve/{quote(address.revision, '')}/"

    def fetch(name: str, target: Path, optional: bool) -> bool:
        return _get(quote(prefix, "/%") + quote(name), target, f"{address.repo}/{name}", optional)

    name = next(n for n in candidates if fetch(n, path, optional=n != candidates[-1]))
    if not name.lower().endswith(".onnx"):
        return path
    home = PurePosixPath(name).parent
    for location in files.external_files(path):
        fetch(str(home / location), sources.inside(folder, location), optional=False)
    for companion in _COMPANIONS:
        for place in dict.fromkeys((str(home / companion), companion)):
            if (listed is None or place in listed) and fetch(
                place, folder / companion, optional=True
            ):
                break
    return path


def _onnx_among(listed: list[str] | None, address: Address) -> list[str]:
    if listed is None:  # Some mirrors serve files, but no listing.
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


def _listing(address: Address) -> list[str] | None:
    request = _request(f"api/models/{quote(address.repo)}/revision/{quote(address.revision, '')}")
    with sources.downloading(address.repo):
        try:
            with build_opener(_KeepTokenOnHub).open(request, timeout=60) as reply:
                return [str(item["rfilename"]) for item in json.loads(reply.read())["siblings"]]
        except (HTTPError, ValueError, KeyError, TypeError):
            return None


def _get(path: str, target: Path, name: str, optional: bool) -> bool:
    with sources.downloading(name):
        try:
            sources.save(build_opener(_KeepTokenOnHub).open(_request(path), timeout=60), target)
        except HTTPError as error:
            if optional and error.code in (403, 404):  # Some mirrors give 403 for a missing file.
                return False
            if error.code in (401, 403):
                raise OSError(f"{error}; check its name, and HF_TOKEN if it is private") from None
            raise
    return True


def _request(path: str) -> Request:
    request = Request(
        f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{path}"
    )
    if token := os.environ.get("HF_TOKEN", "").strip():
        # Python's own complaint about such a header would quote it.
        if not (token.isascii() and token.isprintable()):
            raise SetupError("HF_TOKEN holds a character that no token has; copy it again")
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request
