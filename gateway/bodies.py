"""Reading request bodies within limits of size, time and memory.

aiohttp's `client_max_size` bounds each body alone. It would not count all the bodies in progress
against one budget as they arrive, limit a slow sender's time, or refuse before `100 Continue`.
"""

from __future__ import annotations

import asyncio
import zlib

from aiohttp import ClientPayloadError
from aiohttp.http import HttpProcessingError
from aiohttp.web import BaseRequest, RequestPayloadError

from ..client.spool import Spools
from ..schemas.errors import Refusal, body_too_large
from ..schemas.events.public import MAX_BODY_BYTES

# A body is held as it came, as an event, in Kafka's buffers, and for a moment parsed.
_COPIES = 4
_REQUEST_BYTES = 16_000


class Budget:
    """The memory of the requests in progress, and of the answers that wait to be read."""

    def __init__(self, max_bytes: int, timeout_s: float) -> None:
        self.max_bytes, self.timeout_s = max_bytes, timeout_s
        self.spools = Spools(max_bytes // 8)
        self.held = 0

    @property
    def used(self) -> int:
        return self.held + self.spools.used


class Hold:
    """One request's part of the budget, to be released when it has been answered."""

    __slots__ = ("_budget", "_size")

    def __init__(self, budget: Budget) -> None:
        self._budget, self._size = budget, 0

    @property
    def timeout_s(self) -> float:
        return self._budget.timeout_s

    def take(self, size: int) -> None:
        """Reserve this many bytes. Raises Refusal if the gateway has no room."""
        budget = self._budget
        # One request alone is always let in, or a small setting would refuse it for ever.
        if budget.held + budget.spools.used + size > budget.max_bytes and budget.held > self._size:
            raise Refusal("unavailable", "The gateway is at its memory limit", retry_after_s=1)
        budget.held += size
        self._size += size

    def add(self, size: int) -> None:
        """Count memory that it is too late to refuse. New requests make room for it."""
        self._budget.held += size
        self._size += size

    def release(self) -> None:
        self._budget.held -= self._size

    async def read(self, request: BaseRequest, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        """The body, inflated. Raises Refusal if it is too large, too slow or damaged."""
        _check_size(request.content_length or 0, max_bytes)
        self.take(_REQUEST_BYTES)
        try:
            if request.content.is_eof():
                body = self._counted(request.content.read_nowait(), before=0, max_bytes=max_bytes)
            else:
                body = await self._receive(request, max_bytes)
            encoding = request.headers.get("content-encoding", "identity")
            if encoding != "identity":
                inflated = _inflate(body, encoding, max_bytes=max_bytes + 1)
                return self._counted(inflated, before=0, max_bytes=max_bytes)
        except TimeoutError:
            raise Refusal("request_timeout", "The body took too long to arrive") from None
        except (RequestPayloadError, ClientPayloadError, HttpProcessingError, zlib.error):
            raise Refusal("invalid_request", "The body is cut off or wrongly encoded") from None
        return body

    async def _receive(self, request: BaseRequest, max_bytes: int) -> bytes:
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        async with asyncio.timeout(self._budget.timeout_s):
            async for chunk in request.content.iter_any():
                body += self._counted(chunk, before=len(body), max_bytes=max_bytes)
        return bytes(body)

    def _counted(self, chunk: bytes, before: int, max_bytes: int) -> bytes:
        """Reserve memory for a chunk that follows `before` bytes of the body, and return it."""
        _check_size(before + len(chunk), max_bytes)
        self.take(_COPIES * len(chunk))
        return chunk


def _inflate(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding.lower() not in ("gzip", "deflate"):
        raise Refusal("invalid_request", "Content-Encoding must be gzip or deflate")
    return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, max_bytes)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise body_too_large(max_bytes)
