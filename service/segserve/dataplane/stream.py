"""A live stream, over any transport: one frame runs, the newest one waits, and each gets a reply."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from segserve.dataplane.call import Call
from segserve.errors import ClientGone, SegserveError, StalledUpload
from segserve.formats import outputs
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.task import Outcome, SegmentRequest
from segserve.predictors.frame_state import FrameState

T = TypeVar("T")
_MOST_OWED = 256  # A client that is owed this many replies is not read until it takes some.
_COPIES = 3  # While it arrives, a message is held as sent, as cut out and as unmasked.
Reply = Callable[[Call, Outcome[bytes] | Exception], Awaitable[None]]
"""A function that a transport gives, which sends a frame's result or its error."""


class FrameDropped(SegserveError):
    """A newer frame came before this one's turn."""

    code = "frame_dropped"


@dataclass(eq=False)
class _Frame:
    """A message, from its first bytes to its reply."""

    call: Call
    image: bytes = b""
    error: SegserveError | None = None
    refused: asyncio.Event = field(default_factory=asyncio.Event)

    def refuse(self, error: SegserveError) -> None:
        """Free all that it holds. The error waits for its turn, since replies are in order."""
        self.error = self.error or error
        self.image = b""
        self.call.close()
        self.refused.set()

    def take(self) -> bytes:
        image = self.image
        self.image = b""
        return image


class Stream:
    """One connection's frames. Each is a call of its own, on the model that the connection began with.

    A transport runs `answer` in one task. In another it waits with `next_event`, hands what comes
    to `receiving` or `add`, and at last calls `end`.
    """

    def __init__(self, call: Call, model: Model, options: Options, state: FrameState) -> None:
        self._call = call
        call.begin_streaming()
        self._request = partial(
            SegmentRequest,
            model.predictor,
            options=options,
            choose_writer=outputs.choose,
            state=state,
        )
        self._owed: asyncio.Queue[_Frame | None] = asyncio.Queue(_MOST_OWED)
        self._count = 0
        self._arriving: _Frame | None = None
        self._waiting: _Frame | None = None
        self._gone = asyncio.Event()

    async def receiving(self, size: int) -> None:
        """Count an unfinished message in the budget. If this raises, the connection must end."""
        self._arriving = self._arriving or self._new_frame()
        if not self._arriving.error:
            await self._hold(self._arriving, _COPIES * size)

    async def next_event(self, receive: Callable[[], Awaitable[T]]) -> T:
        """Wait for the transport. Raises if an unfinished message stalls, or has lost its memory."""
        frame = self._arriving
        if not frame:
            return await receive()
        timeout = self._call.plane.settings.timeout
        event = asyncio.ensure_future(receive())
        refused = asyncio.ensure_future(frame.refused.wait())
        await asyncio.wait(
            (event, refused),
            timeout=timeout - frame.call.seconds,
            return_when=asyncio.FIRST_COMPLETED,
        )
        event.cancel()
        refused.cancel()
        if frame.error:
            raise frame.error
        if not event.done() or frame.call.seconds > timeout:
            raise StalledUpload(f"a frame took over {timeout:g} s to arrive (timeout)")
        return event.result()

    async def add(self, image: bytes | SegserveError) -> None:
        """Take a whole message, or the reason why it is no frame."""
        frame = self._arriving = self._arriving or self._new_frame()
        if isinstance(image, SegserveError):
            frame.refuse(image)
        elif not frame.error:
            if self._waiting:
                self._waiting.refuse(
                    FrameDropped(
                        "a newer frame took this one's place; send fewer, or wait for replies"
                    )
                )
            frame.image = image
            try:
                await self._hold(frame, len(image))
                frame.call.context.keep_only(len(image))
            except SegserveError as error:
                frame.refuse(error)
            self._waiting = frame
        await self._owed.put(frame)
        self._arriving = None
        await asyncio.sleep(0)  # An idle stream starts this frame before the next can displace it.

    async def end(self) -> None:
        """Have `answer` return once it has sent the replies that are owed."""
        await self._owed.put(None)

    def leave(self) -> None:
        """Say that the client has left, so that its work is cancelled."""
        self._gone.set()
        for frame in (self._arriving, self._waiting):
            if frame:
                frame.refuse(ClientGone("the client left"))

    async def answer(self, reply: Reply) -> None:
        while True:
            frame = await self._owed.get()
            if not frame:
                return
            if frame is self._waiting:
                self._waiting = None
            with frame.call:  # The reply is sent while its memory still counts.
                await reply(frame.call, frame.error or await self._run(frame))
            await asyncio.sleep(0)  # Hundreds of refusals must not hold up the loop.

    async def _run(self, frame: _Frame) -> Outcome[bytes] | Exception:
        call = frame.call
        try:
            call.context.check_cancelled()
            call.admit(len(frame.image))
            await call.hold_upload(len(frame.image))
            return await call.run(lambda: self._request(frame.take()), self._gone.wait)
        except Exception as error:
            frame.take()
            call.close()
            return error

    def _new_frame(self) -> _Frame:
        own = self._call
        call = Call(own.plane, f"{own.id}/{self._count}")
        call.model_name = own.model_name
        call.version = own.version
        call.fingerprint = own.fingerprint
        self._count += 1
        return _Frame(call)

    async def _hold(self, frame: _Frame, size: int) -> None:
        """Reserve a frame's bytes until its turn. It is refused if other work needs them sooner."""
        loop = asyncio.get_running_loop()
        job = frame.call.context.job

        def give_up(_: Future[None]) -> None:
            assert job.error
            loop.call_soon_threadsafe(frame.refuse, job.error)

        needed = await frame.call.hold_unqueued(size)
        needed.add_done_callback(give_up)
