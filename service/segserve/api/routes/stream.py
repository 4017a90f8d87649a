"""/stream: a WebSocket that answers each image as POST /segment would."""

import asyncio
import base64
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from fastapi import APIRouter
from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from segserve.api.http import websocket
from segserve.api.problems import HttpError, HttpProblem, as_rfc_9457, problem_of
from segserve.dataplane.call import Call
from segserve.dataplane.stream import Stream
from segserve.errors import ClientGone, Malformed, quoted
from segserve.formats import outputs
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.example import example_spec
from segserve.pipeline.task import Outcome
from segserve.settings import Settings

PATH = "/stream"
KEY_ADVICE = (
    "; in a browser, offer the subprotocols segserve and key.KEY, with the key in base64url"
)
_SUBPROTOCOL = "segserve"
_KEY_PREFIX = "key."
_REFUSED, _RESTARTING, _TRY_LATER = 1008, 1012, 1013  # These are WebSocket's close codes.
router = APIRouter()


@router.get(PATH, include_in_schema=False)
async def without_upgrade() -> None:
    raise Malformed(
        f"{PATH} is a WebSocket; connect with ws://, and have any proxy pass the Upgrade header on"
    )


def offered_keys(headers: Headers) -> list[bytes]:
    """A browser can set no header on a WebSocket, so it gives the key as a subprotocol."""
    keys = []
    for name in ",".join(headers.getlist("sec-websocket-protocol")).replace(",", " ").split():
        if name.startswith(_KEY_PREFIX):
            with suppress(ValueError):
                keys.append(base64.urlsafe_b64decode(name.removeprefix(_KEY_PREFIX) + "=="))
    return keys


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.rstrip("/") for origin in settings.cors_origins.replace(",", " ").split()]


def _host(address: str) -> str:
    """An origin or a Host header, without its scheme or a usual port, since a proxy changes those."""
    return re.sub("^https?://|:(80|443)$", "", address.lower())


def _check_options(model: Model, options: Options, settings: Settings) -> None:
    """Refuse a bad query once, and not for each frame."""
    model.predictor.check_takes_frames()
    outputs.choose(example_spec(model.predictor, options, settings))


class Socket:
    """One WebSocket. `report` is told how each of its frames ended."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        report: Callable[[Call, HttpProblem | None], None],
    ) -> None:
        self._scope = scope
        self._headers = Headers(scope=scope)
        self._receive = receive
        self._send = send
        self._report = report
        self._accepted = False

    async def serve(self, call: Call) -> None:
        """Answer frames until the client leaves or the server stops. Raises to refuse the client."""
        plane = call.plane
        self._check_origin(plane.settings)
        options = Options.read(QueryParams(self._scope["query_string"]).multi_items())
        with plane.streams.place() as state:
            model = await call.get_model(options.model)
            await asyncio.to_thread(_check_options, model, options, plane.settings)
            await self._accept(
                {
                    "X-Request-Id": call.id,
                    "X-Model": quote(call.model_name, safe=""),
                    "X-Model-Version": str(call.version),
                    "X-Model-Fingerprint": call.fingerprint,
                }
            )
            stream = Stream(call, model, options, state)
            answering = asyncio.create_task(stream.answer(self._reply))
            try:
                await self._read(stream)
            finally:
                await stream.end()
                await answering
                stream.leave()

    async def close(self, problem: HttpProblem | None, request_id: str) -> None:
        """End the connection, and say why. Without a problem, only a shutdown leaves a client to tell."""
        if not problem:
            await self._send({"type": "websocket.close", "code": _RESTARTING})
            return
        reply = as_rfc_9457(problem, request_id)
        # A browser hides a failed handshake from its page, so it gets the problem as a message.
        in_browser = "origin" in self._headers and problem.code != "forbidden_origin"
        if not (self._accepted or in_browser):
            await reply(self._scope, self._receive, self._send)
            return
        if not self._accepted:
            await self._accept({"X-Request-Id": request_id})
        await self._send_reply(reply.body, is_text=True)
        code = _TRY_LATER if problem.status == 503 else _REFUSED
        await self._send({"type": "websocket.close", "code": code, "reason": problem.code})

    def _check_origin(self, settings: Settings) -> None:
        """CORS does not cover WebSockets, so any site's page could otherwise use this server."""
        allowed = allowed_origins(settings)
        own = _host(self._headers.get("host", ""))
        for origin in self._headers.getlist("origin"):
            if _host(origin) != own and origin not in allowed and "*" not in allowed:
                raise HttpError(
                    "forbidden_origin",
                    f"a page from {quoted(origin)} may not open a stream; add it to cors_origins",
                )

    async def _accept(self, headers: dict[str, str]) -> None:
        self._accepted = True
        await self._send(
            {
                "type": "websocket.accept",
                "subprotocol": _SUBPROTOCOL
                if _SUBPROTOCOL in self._scope["subprotocols"]
                else None,
                "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
            }
        )

    async def _read(self, stream: Stream) -> None:
        while True:
            message = await stream.next_event(self._receive)
            match message["type"]:
                case websocket.RECEIVING:
                    await stream.receiving(message["size"])
                case "websocket.receive" if "bytes" in message:
                    await stream.add(message.pop("bytes"))
                case "websocket.receive":
                    await stream.add(
                        Malformed("that was text; send each image as a binary message")
                    )
                case "websocket.disconnect":
                    stream.leave()
                    return
                case websocket.DRAIN:
                    return

    async def _reply(self, frame: Call, result: Outcome[bytes] | Exception) -> None:
        if isinstance(result, Outcome):
            self._report(frame, None)
            await self._send_reply(result.value, is_text=result.media_type.endswith("json"))
            return
        problem = problem_of(result, frame.id)
        self._report(frame, problem)
        if problem.code != ClientGone.code:
            await self._send_reply(as_rfc_9457(problem, frame.id).body, is_text=True)

    async def _send_reply(self, body: bytes | memoryview, is_text: bool) -> None:
        await self._send({"type": websocket.REPLY, "body": body, "is_text": is_text})
