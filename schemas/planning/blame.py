"""Saying which input of an embeddings request the provider refused."""

from __future__ import annotations

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ..bodies.lenient import UNREADABLE
from ..dialects.values import obj, text_of
from ..events.wire import WireReply, encode


def naming_input(reply: WireReply, index: int) -> WireReply:
    """The provider saw other lists than its caller sent, so its own words cannot say."""
    if not reply.error or not reply.content:  # Carpool's own errors are no input's fault.
        return reply
    label = f"input[{index}]: "
    named = replace(reply, error=replace(reply.error, message=label + reply.error.message))
    with suppress(*UNREADABLE):
        body = obj(msgspec.json.decode(reply.body))
        error = obj(body.get("error")) or body
        field = next((name for name in ("message", "error") if text_of(error.get(name))), None)
        if field:
            error[field] = label + error[field]
            named.body = msgspec.Raw(encode(body))
    return named
