"""Bridging a stream's silences, so that its caller and any proxy between go on waiting."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from .sending import Sender

# The first keep-alive commits the response to status 200. Most refusals have come by this time.
LONGEST_SILENCE_S = 5
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")


class KeepAlive:
    """Writes a stream, and inside `with` fills each silence with something that readers skip."""

    def __init__(
        self, sender: Sender, *, gap_s: float, as_array: bool, set_headers: Callable[[], None]
    ) -> None:
        """`set_headers` is called if a keep-alive is the first thing to be written."""
        self._sender, self._gap_s, self._set_headers = sender, gap_s, set_headers
        self._as_array = as_array
        self._due_at = time.monotonic() + gap_s
        self._between_events = True

    def __enter__(self) -> KeepAlive:
        self._task = asyncio.create_task(self._fill_silences())
        return self

    def __exit__(self, *_: object) -> None:
        self._task.cancel()

    async def write(self, chunk: bytes) -> None:
        was_between, self._between_events = self._between_events, False
        await self._sender.write(chunk)
        self._between_events = chunk.endswith(_EVENT_ENDS) if chunk else was_between
        self._between_events |= self._as_array  # Its items are written whole.
        if chunk:
            self._due_at = time.monotonic() + self._gap_s

    async def _fill_silences(self) -> None:
        with suppress(ConnectionError):
            while True:
                wait_s = self._due_at - time.monotonic()
                if wait_s > 0:
                    await asyncio.sleep(wait_s)
                    continue
                self._due_at = time.monotonic() + self._gap_s
                if self._between_events and self._sender.is_drained:
                    if not self._sender.response.prepared:
                        self._set_headers()
                    await self._sender.write(b"\n" if self._as_array else b": keep-alive\n\n")
