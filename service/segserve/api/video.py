"""The reply to a video, which is sent as it is made."""

import asyncio
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from segserve.api.http.accept import preferred_formats
from segserve.api.inference import model_headers
from segserve.dataplane.call import Call
from segserve.errors import BadOption, ClientGone, DeadlinePassed
from segserve.options import Format, Options
from segserve.predictors.predictor import Predictor
from segserve.video.formats import FORMATS
from segserve.video.run import VideoRequest, VideoRun

_MEDIA_TYPES: dict[Format, str] = {
    name: form.media_type for name, form in FORMATS.items() if name != "mov"
}


class IsVideo(Exception):
    """Ends a photo's task, whose body has turned out to hold a video. That needs a task for each frame."""

    def __init__(self, predictor: Predictor, video: bytes, options: Options, accept: str) -> None:
        if options.format == "mov":
            raise BadOption(
                "format=mov cannot be streamed; use webm or mkv, which also keep alpha, or "
                "segserve segment"
            )
        accepted = preferred_formats(accept, _MEDIA_TYPES)
        self.request = VideoRequest(predictor, video, options, accepted, is_upload=True)


class VideoResponse(Response):
    """An error before the first bytes gets its usual reply. A later one breaks the connection."""

    def __init__(self, call: Call, request: VideoRequest) -> None:
        super().__init__()
        self._call = call
        call.begin_streaming()
        context = call.context
        context.job.model = f"{call.model_name}@{call.version}"
        files = (request.video, request.options.background_image)
        context.keep_only(sum(len(file) for file in files if isinstance(file, bytes)))
        self._run = VideoRun(request, call.plane.settings, context)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks = self._chunks()
        thread = ThreadPoolExecutor(1, "video")
        # After the body, the only message that can come is a disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await self._send_all(chunks, thread, gone, send)
        finally:
            gone.cancel()
            self._call.context.cancel(ClientGone("the request has ended"))
            closed = thread.submit(chunks.close)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))  # Its memory counts until then.

    def _chunks(self) -> Generator[bytes, None, None]:
        with closing(self._run) as run:
            run.open()
            yield b""
            yield from run.chunks()

    async def _send_all(
        self,
        chunks: Generator[bytes, None, None],
        thread: ThreadPoolExecutor,
        gone: "asyncio.Future[Any]",
        send: Send,
    ) -> None:
        timeout = self._call.plane.settings.timeout
        variables = copy_context()
        has_started = False
        while True:
            step = asyncio.wrap_future(thread.submit(variables.run, lambda: next(chunks, None)))
            # Without this, asyncio would log the error that a cancelled step ends with.
            step.add_done_callback(asyncio.Future.exception)
            await asyncio.wait((step, gone), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise ClientGone("the client left")
            if not step.done():
                raise DeadlinePassed(
                    f"a frame was not done within {timeout:g} s (timeout); send smaller frames, or "
                    "try again when the server is less busy"
                )
            chunk = step.result()
            if chunk == b"":
                continue
            if not has_started:
                await send(
                    {
                        "type": "http.response.start",
                        "status": 200,
                        "headers": self._headers_of_run(),
                    }
                )
                has_started = True
            try:
                async with asyncio.timeout(timeout):
                    await send(
                        {
                            "type": "http.response.body",
                            "body": chunk or b"",
                            "more_body": bool(chunk),
                        }
                    )
            except TimeoutError:
                raise ClientGone("the client stopped reading its reply") from None
            if chunk is None:
                return

    def _headers_of_run(self) -> list[tuple[bytes, bytes]]:
        own = {
            "Content-Type": FORMATS[self._run.format].media_type,
            "X-Accel-Buffering": "no",  # nginx would hold the reply back.
        }
        headers = model_headers(self._call) | self._run.headers | own
        return [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
