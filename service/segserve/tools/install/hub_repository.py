"""One commit of a repository on the Hugging Face hub, or on a mirror.

huggingface_hub brings the saved login, the endpoint and the meaning of the hub's errors. Its
`hf_hub_download` needs headers that a plain mirror lacks, and keeps a second copy in its cache.
Its own request headers report on the user's environment, and cost a request of their own.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

from huggingface_hub import (
    constants,
    errors,
    get_session,
    get_token,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.utils import httpx
from tqdm import tqdm

from segserve.errors import SetupError, printable, quoted

T = TypeVar("T")
_PAUSES = (0.5, 1, 2, 4)  # These are the seconds before each further try.
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT = 60
_LOG_IN = "log in with hf auth login, or set HF_TOKEN"


class Repository:
    """Lists and downloads files. All come from one commit, even if the branch moves meanwhile."""

    def __init__(self, name: str, revision: str) -> None:
        self._name, self._revision = name, revision
        # A download resumes at a count of bytes, so they must be the file's own.
        self._headers = {"User-Agent": "segserve", "Accept-Encoding": "identity"}
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        # The HTTP library's own complaint about such a header would quote it.
        if not all(text.isascii() and text.isprintable() for text in self._headers.values()):
            raise SetupError("HF_TOKEN holds a character that no token has; copy it again")
        self.files: list[str] | None = None
        """None where a mirror serves files, but no listing."""
        self._refusal = ""
        url = f"{constants.ENDPOINT}/api/models/{quote(name)}/revision/{quote(revision, '')}"
        with self._asking(name, may_be_absent=True), suppress(ValueError, KeyError, TypeError):
            listing = _retrying(partial(self._json, url))
            self.files = [str(item["rfilename"]) for item in listing["siblings"]]
            self._revision = listing.get("sha") or revision

    def fetch(self, name: str, target: Path) -> bool:
        """Returns whether there is such a file. One that is listed must arrive."""
        if self.files is not None and name not in self.files:
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._asking(f"{self._name}/{name}", may_be_absent=self.files is None):
            url = hf_hub_url(self._name, name, revision=self._revision)
            with target.open("wb") as file:
                _retrying(partial(self._download, url, file, printable(name)))
            return True
        target.unlink()
        return False

    def _json(self, url: str) -> Any:
        reply = get_session().get(url, headers=self._headers, timeout=_TIMEOUT)
        hf_raise_for_status(reply)
        return reply.json()

    def _download(self, url: str, file: BinaryIO, name: str) -> None:
        """Continue from what the file already holds, if the server can."""
        headers = self._headers | ({"Range": f"bytes={file.tell()}-"} if file.tell() else {})
        with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as reply:
            if not reply.is_success:
                reply.read()
            hf_raise_for_status(reply)
            if reply.status_code != 206:
                file.seek(0)
                file.truncate()
            done, length = file.tell(), reply.headers.get("Content-Length")
            total = done + int(length) if length else None
            with tqdm(desc=name, initial=done, total=total, unit="B", unit_scale=True) as progress:
                for chunk in reply.iter_bytes():
                    progress.update(file.write(chunk))

    def lacks(self, name: str | None) -> SetupError:
        if self.files is not None:
            return SetupError(f"the repository {self._name} has no file {quoted(name)}")
        return SetupError(
            f"the repository {self._name} is missing, private or has no {name or 'ONNX file'} (the "
            f"hub answered {self._refusal}); check the name, and if it is private, {_LOG_IN}"
        )

    @contextmanager
    def _asking(self, what: str, may_be_absent: bool) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise SetupError(
                f"the repository {self._name} is gated; accept its terms at "
                f"{constants.ENDPOINT}/{self._name}, then {_LOG_IN}"
            ) from None
        except errors.RevisionNotFoundError:
            raise SetupError(
                f"the repository {self._name} has no revision {quoted(self._revision)}"
            ) from None
        except errors.RepositoryNotFoundError:
            raise SetupError(
                f"the repository {self._name} does not exist, or is private; check the name, and "
                f"if it is private, {_LOG_IN}"
            ) from None
        except errors.HfHubHTTPError as error:
            status, said = error.response.status_code, error.server_message
            self._refusal = f"{status}{f', {quoted(said)}' if said else ''}"
            # Some mirrors give 403 for what they lack.
            if not (may_be_absent and status in (403, 404)):
                raise SetupError(
                    f"cannot download {quoted(what)}: the hub answered {self._refusal}; nothing "
                    "was added"
                ) from None
        except Exception as error:  # The HTTP library's errors share no base class with OSError.
            raise SetupError(f"cannot download {quoted(what)}: {error}") from None


def _retrying(request: Callable[[], T]) -> T:
    """Try again after a broken connection, or an answer that says to."""
    for pause in _PAUSES:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _PASSING_STATUSES:
                raise
        except httpx.TransportError:
            pass
        time.sleep(pause)
    return request()
