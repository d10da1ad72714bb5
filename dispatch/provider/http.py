"""Outgoing HTTP. The library's exceptions are translated here and go no further."""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator, Awaitable, Mapping
from functools import lru_cache
from typing import NoReturn
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.http import HttpProcessingError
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
_FAILURES = (aiohttp.ClientError, HttpProcessingError)
_BEFORE_SENDING = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


class NotSent(Exception):
    """It never reached the server, so sending it again is free."""


class Lost(Exception):
    """It may have run, but no whole answer came back."""


class Response:
    """Enter it to send the request. Raises NotSent or Lost, then or while the body is read."""

    __slots__ = ("_request", "_response", "headers", "status")

    def __init__(self, request: Awaitable[aiohttp.ClientResponse]) -> None:
        self._request = request

    async def __aenter__(self) -> Response:
        try:
            self._response = await self._request
        except _FAILURES as error:
            _translate(error)
        self.status = self._response.status
        self.headers: Mapping[str, str] = self._response.headers
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._response.release()
        if isinstance(error, _FAILURES):
            _translate(error)

    @property
    def request_id(self) -> str:
        """The server's name for this call, if it gives one that is safe to put in a header."""
        for name in _REQUEST_ID_HEADERS:
            if (given := self.headers.get(name)) and given.isascii() and given.isprintable():
                return given[:_MAX_ID_CHARS]
        return ""

    @property
    def chunks(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()

    @property
    def small_chunks(self) -> AsyncIterator[bytes]:
        """For a reader that copies each chunk several times, and holds the copies as it waits."""
        return self._response.content.iter_chunked(_BUFFER_BYTES)

    async def read(self, max_bytes: int) -> bytes:
        """The whole body. Raises OverflowError if it is over `max_bytes`."""
        content = self._response.content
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
        self._session: aiohttp.ClientSession | None = None
        # aiohttp's own `trust_env` goes to a thread twice for every call, and reads ~/.netrc.
        self._target = lru_cache(maxsize=1024)(_target)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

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
        if self._session is None:
            connector = aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEP_ALIVE_S, socket_factory=_probed_socket
            )
            jar = aiohttp.DummyCookieJar()
            self._session = aiohttp.ClientSession(
                connector=connector, cookie_jar=jar, read_bufsize=_BUFFER_BYTES
            )
        address, proxy = self._target(url)
        request = self._session.request(
            method or ("GET" if body is None else "POST"),
            address,
            headers=headers,
            data=body,
            allow_redirects=False,
            proxy=proxy,
            timeout=_timeouts(connect_s, read_s),
            middlewares=() if method in (None, "POST") else (_send_once,),
        )
        return Response(request)


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would send a GET or a DELETE again if its connection broke."""
    try:
        return await send(request)
    except _FAILURES as error:
        _translate(error)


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


def _target(url: str) -> tuple[URL, URL | None]:
    """The parsed address, and the proxy to reach it through."""
    address = URL(url)
    return address, proxy_for(address)


@lru_cache(maxsize=256)
def _timeouts(connect_s: float, read_s: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=connect_s, sock_read=read_s)


def _translate(error: BaseException) -> NoReturn:
    # Only the name: the text may hold an address or a proxy's password.
    kind = NotSent if isinstance(error, _BEFORE_SENDING) else Lost
    raise kind(type(error).__name__) from error
