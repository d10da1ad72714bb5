"""From replies to HTTP responses, in the caller's dialect."""

from __future__ import annotations

import math
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from ..schemas import sse, wire
from ..schemas.answer import STREAM
from ..schemas.dialects.base import Dialect
from ..schemas.wire import WireReply

_JSON = "application/json"
# Carpool has already retried everything else, and an SDK's retries would multiply ours.
_WORTH_RETRYING = ("shed", "unavailable", "request_timeout")


def json_response(value: object, status: int = 200, **headers: str) -> web.Response:
    return web.Response(
        status=status, body=wire.encode(value), headers={"content-type": _JSON} | headers
    )


def reply_headers(reply: WireReply, request_id: str) -> dict[str, str]:
    headers = {"content-type": _JSON, "x-request-id": request_id}
    if reply.served:
        headers["x-carpool-served"] = reply.served
    if reply.route:
        headers["x-carpool-route"] = reply.route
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
    headers, body = reply_headers(reply, request_id), reply.content
    if reply.error and not body:
        body = wire.encode(dialect.error(reply.error))
    elif reply.content_type:
        # A provider's error page must not run as a page of the gateway's.
        headers |= {"content-type": reply.content_type, "content-security-policy": "sandbox"}
    return web.Response(status=reply.http_status or 200, body=body, headers=headers)


async def respond_streaming(
    request: web.BaseRequest,
    runs: AsyncGenerator[tuple[WireReply, bytes]],
    dialect: Dialect,
    request_id: str,
    as_array: bool,
) -> web.StreamResponse:
    """`as_array` is Gemini's stream without `alt=sse`: one JSON array that grows."""
    response, separator = web.StreamResponse(), b"["
    async with aclosing(runs):
        async for reply, chunk in runs:
            if not response.prepared:
                if reply.error:
                    return respond(reply, dialect, request_id)
                response.headers.update(reply_headers(reply, request_id))
                response.headers["content-type"] = _JSON if as_array else STREAM
                response.headers.update({"cache-control": "no-cache", "x-accel-buffering": "no"})
            if reply.error:
                chunk = _error_event(reply, dialect)
            if as_array:
                items = b",\r\n".join(filter(None, map(sse.data_of, sse.Splitter().feed(chunk))))
                chunk, separator = (separator + items, b",\r\n") if items else (b"", separator)
            try:
                await response.prepare(request)
                await response.write(chunk)
            except ConnectionError:
                return response
            if reply.error and request.transport:
                # Without its last chunk, even a client that ignores the event sees a failure.
                request.transport.close()
                return response
    with suppress(ConnectionError):
        await response.write_eof(b"]" if as_array else b"")
    return response


def _error_event(reply: WireReply, dialect: Dialect) -> bytes:
    assert reply.error is not None
    # SDKs raise only on an event with `error` at its top, which a provider's own may lack.
    theirs = reply.content
    raises = theirs.startswith((b'{"error":{', b'{"error": {'))
    return b"data: %b\n\n" % (theirs if raises else wire.encode(dialect.error(reply.error)))
