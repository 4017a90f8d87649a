"""One commit of a repository on the Hugging Face hub, or on a mirror.

huggingface_hub brings the saved login, retries and resuming. Its `hf_hub_download` is not used,
since it needs headers that a plain mirror lacks, and keeps a second copy in its cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, errors, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from segserve.errors import SetupError, printable, quoted

_LOG_IN = "log in with hf auth login, or set HF_TOKEN"


class Repository:
    """Lists and downloads files. All come from one commit, even if the branch moves meanwhile."""

    def __init__(self, name: str, revision: str) -> None:
        self._name, self._revision = name, revision
        self._headers = build_hf_headers(library_name="segserve")
        # The HTTP library's own complaint about such a header would quote it.
        if not all(text.isascii() and text.isprintable() for text in self._headers.values()):
            raise SetupError("HF_TOKEN holds a character that no token has; copy it again")
        self.files: list[str] | None = None
        """None where a mirror serves files, but no listing."""
        self._refusal = ""
        url = f"{constants.ENDPOINT}/api/models/{quote(name)}/revision/{quote(revision, '')}"
        with self._asking(name, may_be_absent=True), suppress(ValueError, KeyError, TypeError):
            reply = http_backoff("GET", url, headers=self._headers, timeout=60, max_retries=3)
            hf_raise_for_status(reply)
            self.files = [str(item["rfilename"]) for item in reply.json()["siblings"]]
            self._revision = reply.json().get("sha") or revision

    def fetch(self, name: str, target: Path) -> bool:
        """Returns whether there is such a file. One that is listed must arrive."""
        if self.files is not None and name not in self.files:
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._asking(f"{self._name}/{name}", may_be_absent=self.files is None):
            url = hf_hub_url(self._name, name, revision=self._revision)
            with target.open("wb") as file:
                http_get(url, file, headers=self._headers, displayed_filename=printable(name))
            return True
        target.unlink()
        return False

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
