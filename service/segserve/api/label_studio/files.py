"""Fetches a task's image from Label Studio. This is the only address that a request can make us open.

No message here quotes the token, a query, or anything that Label Studio sent.
"""

import asyncio
import base64
import io
import posixpath
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Self
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urljoin, urlsplit

import httpx2
import msgspec

from segserve.api.http import upload
from segserve.errors import SegserveError, quoted
from segserve.settings import Settings

Hold = Callable[[int], Awaitable[None]]
# Label Studio's paths for task files, each with the one parameter that it takes and what that may be.
_TASK_FILES = (
    (r"/data/upload/.+", None, ""),
    (r"/data/local-files/?", "d", ".+"),
    (r"/storage-data/uploaded/?", "filepath", "upload/.+"),
    (r"/(tasks|projects)/[0-9]+/(resolve|presign)/?", "fileuri", ".+"),
)
_CLOUDS = ("s3", "gs", "azure-blob", "azure-spi")
_PORTS = {"http": 80, "https": 443}
_ESCAPE = re.compile(r"(^|[/\\])\.\.\s*($|[/\\;?#])|[\x00-\x1f\x7f]")
_MOST_REDIRECTS = 5
_LONGEST_ADDRESS = 4096
_LONGEST_TOKEN_REPLY = 1 << 16


class FetchFailed(SegserveError):
    """Label Studio did not give an image."""

    code = "fetch_failed"


class NoAccess(FetchFailed):
    """Label Studio cannot be reached or refuses the token, so no other image would come either."""


class AddressRefused(SegserveError):
    """A task's image is not one of Label Studio's own files."""

    code = "invalid_option"


class _Refreshed(msgspec.Struct):
    access: str


class TaskFiles:
    """A connection to Label Studio, for the length of one request."""

    def __init__(self, settings: Settings) -> None:
        assert settings.label_studio_url
        self._settings = settings
        self._base = urlsplit(settings.label_studio_url.rstrip("/"))
        secret = settings.label_studio_token
        self._token = secret.get_secret_value().strip() if secret else ""
        self._is_personal = self._token.count(".") == 2  # A personal token is a JWT.
        self._authorization = f"Token {self._token}" if self._token else ""
        self._is_refreshed = False
        # The environment's proxies and .netrc are ignored, since the token must reach nobody else.
        self._client = httpx2.AsyncClient(trust_env=False, timeout=upload.STALL_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def fetch(self, address: str, task_id: int, hold: Hold) -> bytes:
        """`hold` is told the size so far, and may refuse it or wait for the memory."""
        url = self._checked(_as_served(address.strip(), task_id))
        name = quoted(urlsplit(url).path)
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await self._download(url, name, hold)
        except (TimeoutError, httpx2.TimeoutException):
            raise FetchFailed(
                f"Label Studio did not send {name} in time; check label_studio_url, and timeout"
            ) from None
        except httpx2.ConnectError as error:
            raise NoAccess(
                f"Label Studio cannot be reached ({error}); check label_studio_url, as this "
                "server sees it"
            ) from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise FetchFailed(
                f"fetching {name} from Label Studio failed ({type(error).__name__}); check "
                "label_studio_url and label_studio_token"
            ) from None

    async def _download(self, url: str, name: str, hold: Hold) -> bytes:
        for _ in range(_MOST_REDIRECTS + 1):
            async with self._get(url) as reply:
                if reply.status_code == 200:
                    return await self._read(reply, hold)
                if not reply.has_redirect_location:
                    raise self._failure(reply.status_code, name)
            try:
                url = self._checked(urljoin(url, reply.headers["location"]))
            except (AddressRefused, ValueError):
                raise FetchFailed(
                    f"Label Studio redirects {name} away from its own task files, which is not "
                    "followed; turn off the storage's pre-signed URLs, and check label_studio_url "
                    "and label_studio_token"
                ) from None
        raise FetchFailed(f"Label Studio redirects {name} over {_MOST_REDIRECTS} times")

    @asynccontextmanager
    async def _get(self, url: str) -> AsyncIterator[httpx2.Response]:
        """A personal token only buys another, which is bought again if it runs out."""
        if self._is_refreshed:
            async with self._client.stream("GET", url, headers=self._headers()) as reply:
                if reply.status_code != 401:
                    yield reply
                    return
        if self._is_personal:
            await self._refresh()
        async with self._client.stream("GET", url, headers=self._headers()) as reply:
            yield reply

    def _headers(self) -> dict[bytes, bytes]:
        headers = {b"Accept-Encoding": b"identity"}
        if self._authorization:
            headers[b"Authorization"] = self._authorization.encode()
        return headers

    async def _refresh(self) -> None:
        url = f"{self._base.geturl()}/api/token/refresh/"
        body = b""
        async with self._client.stream("POST", url, json={"refresh": self._token}) as reply:
            if reply.status_code in (400, 401, 403):
                raise self._failure(401, "")
            async for part in reply.aiter_bytes():
                body += part
                if len(body) > _LONGEST_TOKEN_REPLY:
                    break
        try:
            self._authorization = f"Bearer {msgspec.json.decode(body, type=_Refreshed).access}"
        except (msgspec.DecodeError, UnicodeError):
            raise NoAccess(
                f"Label Studio answers {reply.status_code}, with no access token, when it is sent "
                "label_studio_token; check label_studio_url"
            ) from None
        self._is_refreshed = True

    async def _read(self, reply: httpx2.Response, hold: Hold) -> bytes:
        limit = self._settings.max_upload_mb
        upload.check_size(int(reply.headers.get("content-length", 0)), limit, "the image")
        body = io.BytesIO()
        async for part in reply.aiter_raw():
            upload.check_size(body.tell() + len(part), limit, "the image")
            await hold(body.tell() + len(part))
            body.write(part)
        return body.getvalue()

    def _failure(self, status: int, name: str) -> FetchFailed:
        if status == 401:
            cause = "refuses label_studio_token" if self._token else "needs label_studio_token"
            return NoAccess(
                f"Label Studio {cause} (401); set it to a personal access token from Account & "
                "Settings, or to a legacy token if the organisation allows those"
            )
        fix = "check that the file is there"
        if status == 403:
            fix = "check that the user of label_studio_token may see it, and that local files are served"
        return FetchFailed(f"Label Studio answers {status} for the image {name}; {fix}")

    def _checked(self, address: str) -> str:
        """The URL to open. It is built anew from the parts that were judged, on our own origin."""
        base = self._base
        try:
            given = urlsplit(address)
            is_ours = not (given.scheme or given.netloc) or _origin(given) == _origin(base)
        except ValueError:
            is_ours = False
        if not is_ours or len(address) > _LONGEST_ADDRESS:
            raise AddressRefused(
                "the image's address is not at label_studio_url, the only origin that this server "
                "fetches from; upload the image to Label Studio, or add it through a storage"
            )
        path = unquote(given.path)
        path = posixpath.normpath("/" + path.lstrip("/")) + ("/" if path.endswith("/") else "")
        if path.startswith(f"{base.path}/"):
            path = path.removeprefix(base.path)
        parameters = dict(parse_qsl(given.query))
        for pattern, key, allowed in _TASK_FILES:
            value = parameters.get(key, "") if key else ""
            is_match = re.fullmatch(pattern, path) and re.fullmatch(allowed, value)
            if is_match and not _may_escape(path) and not _may_escape(value):
                query = f"?{urlencode({key: value}, safe='/', quote_via=quote)}" if key else ""
                return f"{base.geturl()}{quote(path)}{query}"
        raise AddressRefused(
            f"{quoted(path)} is not the address of one of Label Studio's task files; upload the "
            "image to Label Studio, or add it through a storage"
        )


def _as_served(address: str, task_id: int) -> str:
    """A task names a file in a bucket by its place there, and Label Studio serves it by a path."""
    if address.partition("://")[0] in _CLOUDS:
        return f"/tasks/{task_id}/resolve/?fileuri={base64.urlsafe_b64encode(address.encode()).decode()}"
    if address.startswith("upload/"):
        return f"/data/{quote(address)}"
    return address


def _origin(url: SplitResult) -> tuple[str, str | None, int | None]:
    return url.scheme, url.hostname, url.port or _PORTS.get(url.scheme)


def _may_escape(path: str) -> bool:
    """Whether a proxy that decodes this again, or splits it otherwise, could climb out of a folder."""
    while unquote(path) != path:
        path = unquote(path)
    return bool(_ESCAPE.search(path))
