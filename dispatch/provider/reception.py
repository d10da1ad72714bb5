"""One attempt's answer while it arrives: what it has shown so far, and the memory it takes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from io import BytesIO

import msgspec

from ...schemas.bodies.transcript import Transcript
from ...schemas.dialects.generation import Reading
from .http import Response
from .memory import AnswerMemory
from .owners import NewIds


class Reception(msgspec.Struct, eq=False):
    """It outlives an error in the attempt, so that what was seen before the error still counts."""

    memory: AnswerMemory
    # Takes a stream's events as they come, except those that end it, all of them so far, and the
    # `request_id`. It must not refer to this, or each call's bodies would wait for the collector.
    emit: Callable[[bytes, Transcript, str], None]
    request_id: str = ""  # The provider's name for the call.
    accepted: bool = False  # The status was 2xx.
    tool_ran: bool = False  # The answer shows that the provider ran a tool that may act.
    time_limit: asyncio.Timeout | None = None
    unchecked: Reading | None = None  # A whole answer that has a contract to keep.
    transcript: Transcript | None = None  # What was emitted.
    ending: bytes = b""  # The events that follow those.
    new_ids: NewIds | None = None  # Present if the ids in the answer must be remembered.
    on_work: Callable[[], None] | None = None  # Called once, when a stream shows the model at work.
    may_be_declined: bool = False  # Until then. So nothing is emitted, and it can be sent again.

    def saw_work(self) -> None:
        on_work, self.on_work, self.may_be_declined = self.on_work, None, False
        if on_work:
            on_work()

    async def read(self, response: Response, max_bytes: int) -> bytes:
        """The whole body, as memory allows. Raises OverflowError if it is over `max_bytes`."""
        body = BytesIO()  # Unlike a list of chunks, it gives up its bytes without a copy.
        async for chunk in response.chunks:
            body.write(chunk)
            size = body.tell()
            if size > max_bytes:
                raise OverflowError
            if room := self.memory.room_to_read(self, size):
                await self.pause(room)
        return body.getvalue()

    async def send_on(self, part: bytes, transcript: Transcript) -> None:
        """Emit some events of a stream. Their reader may at once use the ids in them."""
        if self.new_ids:
            await self.save_ids()
        transcript.add(part)
        self.emit(part, transcript, self.request_id)

    async def save_ids(self) -> None:
        if self.new_ids and self.new_ids.unsaved:
            await self.pause(self.new_ids.save())

    async def make_room(self, *, held: int) -> None:
        """Wait until a stream that holds this many bytes may be read on."""
        if room := self.memory.room_to_read(self, held):
            await self.pause(room)
        if self.memory.unwritten.congested:
            await self.pause(self.memory.until_uncongested())

    async def pause(self, until: Awaitable[None]) -> None:
        """Wait with the call's clock stopped, since the provider is not the one who is slow."""
        limit, now = self.time_limit, asyncio.get_running_loop().time
        assert limit is not None
        left_s = (limit.when() or 0) - now()
        if not limit.expired():
            limit.reschedule(None)
        await until
        limit.reschedule(now() + left_s)
