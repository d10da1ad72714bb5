"""From replies to HTTP responses, in the caller's dialect."""

from __future__ import annotations

import math
import random
from base64 import b64decode
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from ..client.spool import SpooledReply
from ..schemas.bodies import sse
from ..schemas.bodies.lenient import JSON_TYPE
from ..schemas.dialects.base import Dialect
from ..schemas.errors import Refusal
from ..schemas.events import wire
from ..schemas.events.wire import WireReply
from ..schemas.stored.answer import STREAM
from .bodies import Hold
from .keep_alive import KeepAlive
from .sending import Sender

# Carpool has already retried everything else, and an SDK's retries would multiply ours.
_WORTH_RETRYING = ("shed", "unavailable", "request_timeout")


def json_response(value: object, status: int = 200, **headers: str) -> web.Response:
    return web.Response(
        status=status, body=wire.encode(value), headers={"content-type": JSON_TYPE} | headers
    )


def reply_headers(reply: WireReply, request_id: str) -> dict[str, str]:
    headers = {**reply.headers, "content-type": JSON_TYPE, "x-request-id": request_id}
    if reply.served:
        headers["x-carpool-served"] = reply.served
    if reply.route:
        headers["x-carpool-route"] = reply.route
    if reply.provider_request_id:
        headers["x-carpool-provider-request-id"] = reply.provider_request_id
    if reply.fingerprint:
        headers["x-carpool-fingerprint"] = reply.fingerprint
    if reply.unshared:
        headers["x-carpool-unshared"] = reply.unshared
    if error := reply.error:
        headers["x-should-retry"] = "true" if error.code in _WORTH_RETRYING else "false"
        if error.retry_after_s:
            # SDKs follow a hint exactly, so equal hints would bring them all back at once.
            wait_s = error.retry_after_s + random.uniform(0, min(error.retry_after_s / 2, 5))
            headers["retry-after"] = str(math.ceil(wait_s))
            headers["retry-after-ms"] = str(round(wait_s * 1000))
    return headers


def respond(reply: WireReply, dialect: Dialect, request_id: str) -> web.Response:
    """A whole reply as the provider sent it, or Carpool's own error in the caller's dialect."""
    body = _decoded(reply, reply.content)
    if reply.error and not body:
        body, headers = wire.encode(dialect.error(reply.error)), reply_headers(reply, request_id)
    else:
        headers = _content_headers(reply, request_id)
    return web.Response(status=reply.http_status or 200, body=body, headers=headers)


def _decoded(reply: WireReply, piece: bytes) -> bytes:
    """Parts and slices have lengths that four divides, so base64 can be read piece by piece."""
    return b64decode(piece) if reply.encoding else piece


def _content_headers(reply: WireReply, request_id: str) -> dict[str, str]:
    headers = reply_headers(reply, request_id)
    if reply.content_type:
        # A provider's error page must not run as a page of the gateway's.
        headers["content-type"] = reply.content_type
        headers |= {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}
    return headers


async def respond_spooled(
    request: web.BaseRequest, hold: Hold, reply: SpooledReply, request_id: str
) -> web.StreamResponse:
    """Send a large reply slice by slice, as fast as the caller reads it."""
    sender = Sender(request, hold)
    response = sender.response
    response.set_status(reply.http_status or 200)
    response.headers.update(_content_headers(reply, request_id))
    response.content_length = reply.size
    if reply.encoding:
        padding = reply.spool.read(reply.start + reply.size - 2, 2).count(b"=")
        response.content_length = reply.size // 4 * 3 - padding
    with suppress(ConnectionError):
        for piece in reply.slices():
            await sender.write(_decoded(reply, piece))
        await sender.finish()
    return response


async def respond_streaming(
    request: web.BaseRequest,
    hold: Hold,
    runs: AsyncGenerator[tuple[WireReply, bytes]],
    *,
    dialect: Dialect,
    request_id: str,
    as_array: bool,
    longest_silence_s: float,
) -> web.StreamResponse:
    """Pass a stream on as it comes. `runs` gives each reply with the bytes that it adds.

    A failure before the first byte or keep-alive is an ordinary error response. A later one is an
    error event, after which the connection is cut.
    """
    sender = Sender(request, hold)
    array = _HeldArray(hold) if as_array else None
    response = sender.response

    def set_headers(first: WireReply | None = None) -> None:
        headers = reply_headers(first, request_id) if first else {"x-request-id": request_id}
        headers["content-type"] = JSON_TYPE if as_array else STREAM
        if first and (first.encoding or (first.status == "ok" and first.content_type != STREAM)):
            headers = _content_headers(first, request_id)  # The provider did not stream it.
        response.headers.update(headers)
        response.headers.update({"cache-control": "no-cache", "x-accel-buffering": "no"})

    with KeepAlive(
        sender, gap_s=longest_silence_s, as_array=as_array, set_headers=set_headers
    ) as writer:
        async with aclosing(runs):
            async for reply, chunk in runs:
                if array and not reply.error:
                    try:
                        chunk = array.feed(chunk)
                    except Refusal as refusal:
                        reply = wire.failure(refusal.fault)
                if not response.prepared:
                    if reply.error:
                        return respond(reply, dialect, request_id)
                    set_headers(reply)
                if reply.error:
                    chunk = error_event(reply, dialect)
                    chunk = array.end_with(chunk) if array else chunk
                try:
                    await writer.write(_decoded(reply, chunk))
                except ConnectionError:
                    return response
                if reply.error and request.transport:
                    # Without its last chunk, even a client that ignores the event sees a failure.
                    request.transport.close()
                    return response
    with suppress(ConnectionError):
        await sender.finish(sse.Array.END if array else b"")
    return response


class _HeldArray:
    """Each reader of an array holds a whole event at a time, which may be a large image."""

    _COPIES = 3

    def __init__(self, hold: Hold) -> None:
        self._hold, self._array = hold, sse.Array()
        self._unfinished = self._held = 0

    def feed(self, chunk: bytes) -> bytes:
        """Raises Refusal at the gateway's memory limit."""
        self._unfinished += len(chunk)
        if self._unfinished > self._held:
            self._hold.take(self._COPIES * (self._unfinished - self._held))
            self._held = self._unfinished
        if items := self._array.feed(chunk):
            self._unfinished = len(chunk)
        return items

    def end_with(self, event: bytes) -> bytes:
        return self._array.feed(event)


def error_event(reply: WireReply, dialect: Dialect) -> bytes:
    """The event that ends a stream whose final reply is this failure."""
    assert reply.error is not None
    return dialect.error_event(reply.error, provider_body=reply.content)
