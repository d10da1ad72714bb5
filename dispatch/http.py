"""Outgoing HTTP. The library's exceptions are translated here and go no further."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport


class NotSent(Exception):
    """It never reached the server, so sending it again is free."""


class Lost(Exception):
    """It may have run, but no whole answer came back."""


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    async def read(self, max_bytes: int) -> bytes:
        chunks: list[bytes] = []
        async for chunk in self.chunks:
            chunks.append(chunk)
            if (max_bytes := max_bytes - len(chunk)) < 0:
                raise OverflowError
        return b"".join(chunks)


class Http:
    """Never retries, keeps no cookies and follows no redirects."""

    def __init__(self) -> None:
        # httpx's own pool slows to a crawl with a thousand calls open.
        self._transport = AiohttpTransport(limits=httpx.Limits(keepalive_expiry=4))

    async def close(self) -> None:
        await self._transport.aclose()

    @asynccontextmanager
    async def open(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        connect_s: float,
        read_s: float,
    ) -> AsyncGenerator[Response]:
        timeouts = {"timeout": {"connect": connect_s, "read": read_s}}
        method = "GET" if body is None else "POST"
        request = httpx.Request(method, url, headers=headers, content=body, extensions=timeouts)
        try:
            response = await self._transport.handle_async_request(request)
            try:
                yield Response(response.status_code, response.headers, response.aiter_bytes())
            finally:
                await response.aclose()
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            cause = error.__cause__ or error
            unsent = isinstance(
                cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            )
            raise (NotSent if unsent else Lost)(type(cause).__name__) from error
