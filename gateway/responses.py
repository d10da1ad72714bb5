"""From replies to HTTP responses, in the caller's dialect."""

from __future__ import annotations

import math
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from ..schemas import sse, wire
from ..schemas.answer import STREAM
from ..schemas.dialects.base import Dialect, error_in
from ..schemas.wire import WireReply

_JSON = "application/json"
# A socket's buffer copies what it cannot send yet, and one answer may be going to many callers.
_SLICE_BYTES = 2**18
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
    headers, status = reply_headers(reply, request_id), reply.http_status or 200
    if len(reply.body) > _SLICE_BYTES:
        headers["content-length"] = str(len(reply.body))
        return web.Response(status=status, body=_slices(memoryview(reply.body)), headers=headers)
    body = reply.content
    if reply.error and not body:
        body = wire.encode(dialect.error(reply.error))
    elif reply.content_type:
        # A provider's error page must not run as a page of the gateway's.
        headers |= {"content-type": reply.content_type, "content-security-policy": "sandbox"}
    return web.Response(status=status, body=body, headers=headers)


async def _slices(body: memoryview) -> AsyncGenerator[memoryview]:
    for at in range(0, len(body), _SLICE_BYTES):
        yield body[at : at + _SLICE_BYTES]


async def respond_streaming(
    request: web.BaseRequest,
    runs: AsyncGenerator[tuple[WireReply, bytes]],
    dialect: Dialect,
    request_id: str,
    as_array: bool,
) -> web.StreamResponse:
    response, array = web.StreamResponse(), sse.Array() if as_array else None
    async with aclosing(runs):
        async for reply, chunk in runs:
            if not response.prepared:
                if reply.error:
                    return respond(reply, dialect, request_id)
                response.headers.update(reply_headers(reply, request_id))
                response.headers["content-type"] = _JSON if as_array else STREAM
                response.headers.update({"cache-control": "no-cache", "x-accel-buffering": "no"})
            if reply.error:
                chunk = error_event(reply, dialect)
            if array:
                chunk = array.feed(chunk)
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
        await response.write_eof(array.END if array else b"")
    return response


def error_event(reply: WireReply, dialect: Dialect) -> bytes:
    assert reply.error is not None
    # SDKs raise only on an event with `error` at its top, which a provider's own may lack.
    theirs = error_in(reply.content)
    error = {"error": theirs} if "message" in theirs else dialect.error(reply.error)
    return b"data: %b\n\n" % wire.encode(error)
