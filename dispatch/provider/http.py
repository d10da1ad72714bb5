"""Outgoing HTTP. The library's exceptions are translated here and go no further.

It uses aiohttp's pool, writer and parser without its `ClientSession`. That prepares every request
afresh, for cookies, redirects and retries that Carpool must not have, which costs a worker a
fifth more.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, StreamWriter
from yarl import URL

# Under the five seconds after which common servers close, or a call would meet a closing socket.
_KEEP_ALIVE_S = 4
# A call that is not being read holds twice this, and one read from its socket.
_BUFFER_BYTES = 2**15
# NATs and load balancers drop a connection that is silent for some minutes, as a long call is.
_TCP_PROBE_S = 30
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id")
_MAX_ID_CHARS = 200
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LARGE_BODY_BYTES = 2**16
_PIECE_BYTES = 2**18
_INTERIM = (100, *range(102, 200))  # Such as `103 Early Hints`. No HTTP follows a 101.
_FAILURES = (aiohttp.ClientError, HttpProcessingError)


class NotSent(Exception):
    """It never reached the server, so sending it again is free."""


class Lost(Exception):
    """It may have run, but no whole answer came back."""


class Response:
    """Enter it to send the request. Raises NotSent or Lost, then or while the body is read."""

    __slots__ = (
        "_body",
        "_connect_s",
        "_connection",
        "_content",
        "_given",
        "_is_answered",
        "_pool",
        "_read_s",
        "_target",
        "_upload",
        "headers",
        "status",
    )

    def __init__(
        self,
        pool: aiohttp.TCPConnector,
        target: aiohttp.ClientRequest,
        *,
        headers: Mapping[str, str],
        body: bytes | None,
        connect_s: float,
        read_s: float,
    ) -> None:
        self._pool, self._target, self._given, self._body = pool, target, headers, body
        self._connect_s, self._read_s = connect_s, read_s
        self._upload: asyncio.Task[None] | None = None
        self._is_answered = False

    async def __aenter__(self) -> Response:
        try:
            connection = await self._pool.connect(self._target, [], _timeouts(self._connect_s))
        except (aiohttp.ClientError, OSError) as error:
            # Only the name: the text may hold an address or a proxy's password.
            raise NotSent(type(error).__name__) from error
        if (protocol := connection.protocol) is None or protocol.should_close:
            connection.close()  # What it heard while it was idle is no answer to this call.
            raise NotSent("StaleConnection")
        self._connection = connection
        try:
            await self._send(protocol)
            await self._read_head(protocol)
        except BaseException as error:
            self._end(error)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._end(error)

    async def _send(self, protocol: ResponseHandler) -> None:
        target, body = self._target, self._body
        protocol.set_response_params(
            read_until_eof=True, read_timeout=self._read_s, read_bufsize=_BUFFER_BYTES
        )
        headers = target.headers.copy()
        headers.update(self._given)
        if body:
            headers["Content-Length"] = str(len(body))
        # A plain proxy is told the whole address, which it may log.
        is_relayed = target.proxy and not target.is_ssl()
        path = target.url.with_user(None) if is_relayed else target.url.raw_path_qs
        writer = StreamWriter(protocol, target.loop)
        await writer.write_headers(f"{target.method} {path} HTTP/1.1", headers)
        if body:
            await writer.write(body[:_PIECE_BYTES], drain=False)
        writer.send_headers()
        protocol.start_timeout()
        if body and len(body) > _PIECE_BYTES:  # A server may answer before it has all gone.
            self._upload = asyncio.create_task(self._send_rest(writer, protocol, memoryview(body)))

    async def _send_rest(
        self, writer: StreamWriter, protocol: ResponseHandler, body: memoryview
    ) -> None:
        """An upload that moves is no silence. TLS would take it whole, and hide how it goes."""
        with suppress(ConnectionError):  # The reader hears of that too.
            for at in range(_PIECE_BYTES, len(body), _PIECE_BYTES):
                await asyncio.sleep(0)  # TLS hears of a broken connection only in the next turn.
                await writer.drain()
                await writer.write(body[at : at + _PIECE_BYTES], drain=False)
                if not self._is_answered and len(protocol) == 0:
                    protocol.start_timeout()

    async def _read_head(self, protocol: ResponseHandler) -> None:
        """The parser stops the timer as a response ends. One started after that would strike the
        connection's next call."""
        message, self._content = await protocol.read()
        while message.code in _INTERIM:
            if len(protocol) == 0:  # No later response has come yet.
                protocol.start_timeout()
            message, self._content = await protocol.read()
        self._is_answered = True
        is_early = self._upload is not None and not self._upload.done()
        # TLS hides how much has yet to go, so any refusal of a large body may be an early one.
        if is_early or (message.code >= 300 and len(self._body or b"") > _LARGE_BODY_BYTES):
            protocol.force_close()
        self.status: int = message.code
        self.headers: Mapping[str, str] = message.headers

    def _end(self, error: BaseException | None) -> None:
        """A connection is used again only if nothing of this call is left on it."""
        connection, transport = self._connection, self._connection.transport
        is_cut_short = self._upload is not None and self._upload.cancel()
        if transport and (is_cut_short or transport.get_write_buffer_size()):
            transport.abort()  # Closing would wait for the server to read the rest.
            connection.close()
        elif error:
            connection.close()
        else:
            connection.release()
        if isinstance(error, _FAILURES):
            raise Lost(type(error).__name__) from error

    @property
    def request_id(self) -> str:
        """The server's name for this call, if it gives one that is safe to put in a header."""
        for name in _REQUEST_ID_HEADERS:
            if (given := self.headers.get(name)) and given.isascii() and given.isprintable():
                return given[:_MAX_ID_CHARS]
        return ""

    @property
    def chunks(self) -> AsyncIterator[bytes]:
        return self._content.iter_any()

    @property
    def small_chunks(self) -> AsyncIterator[bytes]:
        """For a reader that copies each chunk several times, and holds the copies as it waits."""
        return self._content.iter_chunked(_BUFFER_BYTES)

    async def read(self, max_bytes: int) -> bytes:
        """The whole body. Raises OverflowError if it is over `max_bytes`."""
        content = self._content
        chunks: list[bytes] = []
        size = 0
        while not content.at_eof():
            chunk = await content.readany()
            chunks.append(chunk)
            size += len(chunk)
            if size > max_bytes:
                raise OverflowError
        return b"".join(chunks)


class Http:
    """Never repeats a call for a caller, keeps no cookies and follows no redirects."""

    def __init__(self) -> None:
        self._pool: aiohttp.TCPConnector | None = None
        self._target = lru_cache(maxsize=1024)(_target)

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()

    def open(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        connect_s: float,
        read_s: float,
        method: str | None = None,
    ) -> Response:
        """By default a POST of the body, or a GET if there is none.

        `read_s` is the longest silence.
        """
        self._pool = self._pool or aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_KEEP_ALIVE_S, socket_factory=_probed_socket
        )
        try:
            target = self._target(method or ("GET" if body is None else "POST"), url)
        except aiohttp.InvalidURL as error:
            raise NotSent(type(error).__name__) from error
        return Response(
            self._pool, target, headers=headers, body=body, connect_s=connect_s, read_s=read_s
        )


def _probed_socket(address: tuple[int, int, int, str, object]) -> socket.socket:
    """A socket with TCP keep-alive."""
    family, kind, protocol, _, _ = address
    made = socket.socket(family, kind, protocol)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # macOS has the second.
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_PROBE_S)
    return made


def proxy_for(url: URL) -> URL | None:
    """As `HTTPS_PROXY` and the like say. This machine itself is always reached directly."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or url.host in _LOOPBACK or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


def _target(method: str, url: str) -> aiohttp.ClientRequest:
    """Where to connect, and the usual headers. It is never sent itself."""
    address, loop = URL(url), asyncio.get_running_loop()
    # aiohttp's own `trust_env` goes to a thread twice for every call, and reads ~/.netrc.
    return aiohttp.ClientRequest(method, address, proxy=proxy_for(address), loop=loop)


@lru_cache(maxsize=256)
def _timeouts(connect_s: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=connect_s)
