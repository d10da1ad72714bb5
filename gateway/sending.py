"""Writing a long response to a caller who may have stopped reading."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable

from aiohttp import web

from ..client.spool import SLICE_BYTES
from .bodies import Hold

# A write waits for the caller once this much is unsent.
_UNSENT_BYTES = 2**14


class Sender:
    """Its methods raise ConnectionError if the caller has gone, or is cut off for not reading."""

    def __init__(self, request: web.BaseRequest, hold: Hold) -> None:
        self.response = web.StreamResponse()
        self._request, self._hold = request, hold
        self._buffering = False

    @property
    def is_drained(self) -> bool:
        transport = self._request.transport
        return transport is not None and not transport.get_write_buffer_size()

    async def write(self, data: bytes) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._request)
        transport = self._request.transport
        if transport is None:
            raise ConnectionResetError
        # Most of a stream's events go straight to the socket, and are spared a timer.
        if transport.get_write_buffer_size() + len(data) <= _UNSENT_BYTES:
            return await self.response.write(data)
        if not self._buffering:
            self._buffering = True
            self._hold.add(_UNSENT_BYTES + 2 * SLICE_BYTES)
            transport.set_write_buffer_limits(high=_UNSENT_BYTES, low=_UNSENT_BYTES)
        for at in range(0, len(data), SLICE_BYTES):
            await self._in_time(self._write_slice(data[at : at + SLICE_BYTES]))

    async def finish(self, data: bytes = b"") -> None:
        await self.response.prepare(self._request)
        await self._in_time(self.response.write_eof(data))

    async def _write_slice(self, data: bytes) -> None:
        await self.response.write(data)
        await self._request.writer.drain()
        await asyncio.sleep(0)  # A fast reader never makes a write wait.

    async def _in_time(self, write: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._hold.timeout_s):
                await write
        except TimeoutError:
            if transport := self._request.transport:
                transport.abort()  # Closing would wait for the caller to read what is unsent.
            raise ConnectionResetError from None
