"""Replies in a call's own dialect. The server is built from these, and so can a hook be."""

import asyncio
from collections.abc import Mapping, Sequence

from aiohttp import web

from . import anthropic_dialect, gemini_dialect, lookups, openai_dialect
from .call import Call, Json

_OWN_MODULES = {"gemini": gemini_dialect, "anthropic": anthropic_dialect}


def read_call(call: Call, dimensions: int, max_inputs: int) -> None:
    """Fill in a call from its body. Raises ValueError, or another error for a wrong shape."""
    usual = lookups if call.endpoint in lookups.ENDPOINTS else openai_dialect
    _OWN_MODULES.get(call.dialect, usual).read(call, dimensions, max_inputs)


def answer_body(call: Call) -> Json:
    """The JSON of a normal, unstreamed answer."""
    usual = lookups if call.endpoint in lookups.ENDPOINTS else openai_dialect
    return _OWN_MODULES.get(call.dialect, usual).answer(call)


def stream_frames(call: Call) -> list[bytes]:
    """The frames of a normal stream, to its terminator. The text comes in four of them."""
    return _OWN_MODULES.get(call.dialect, openai_dialect).frames(call)


def error_for(
    call: Call,
    status: int,
    message: str = "Simulated error.",
    *,
    retry_after_s: float | None = None,
) -> web.Response:
    if call.dialect.startswith("gemini"):
        return gemini_dialect.gemini_error(
            status, message, retry_after_s=retry_after_s, wrapped=call.dialect != "gemini"
        )
    if call.dialect == "anthropic":
        return anthropic_dialect.anthropic_error(status, message, retry_after_s=retry_after_s)
    return openai_dialect.openai_error(status, message, retry_after_s=retry_after_s)


async def send_frames(
    call: Call,
    request: web.BaseRequest,
    frames: Sequence[bytes],
    interval_s: float = 0,
    headers: Mapping[str, str] | None = None,
) -> web.StreamResponse:
    """Start a 200 stream and write `frames`. It stays open for more until the hook returns it."""
    array = call.dialect == "gemini" and call.query.get("alt") != "sse"
    response = web.StreamResponse(headers=headers)
    response.content_type = "application/json" if array else "text/event-stream"
    await response.prepare(request)
    call.status = 200
    for i, frame in enumerate(frames if interval_s else [b"".join(frames)]):
        if i:
            await asyncio.sleep(interval_s)
        await response.write(frame)
    return response


def drop_connection(request: web.BaseRequest) -> web.StreamResponse:
    """Cut the connection, before or during a reply. The hook should return the result."""
    if request.transport:
        request.transport.abort()
    return web.Response()
