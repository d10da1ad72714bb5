"""From a worker's reply to what the work folder keeps of it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ...schemas.dialects.values import error_in, text_of
from ...schemas.errors import Fault
from ...schemas.events import wire
from ...schemas.events.columns import ColumnReply
from ...schemas.events.wire import WireReply
from ...schemas.planning import embeddings
from .work import StoredReply


def explained(reply: WireReply, why: Fault) -> Fault:
    """The fault with the provider's own words, which Carpool keeps out of its messages."""
    said = text_of(error_in(reply.content).get("message"))[:500]
    return msgspec.structs.replace(why, message=f"{why.message}: {said}") if said else why


def stored_reply(reply: WireReply, is_vector: bool) -> StoredReply:
    status, tokens = reply.http_status or 200, sum(reply.tokens or ())
    if is_vector and not reply.error:
        vector = embeddings.vector_of(reply)
        return StoredReply(
            status=status, tokens=tokens, model=vector.model, error="", body=vector.packed
        )
    error = wire.encode(explained(reply, reply.error)).decode() if reply.error else ""
    return StoredReply(status=status, tokens=tokens, model="", error=error, body=_json_of(reply))


def stored_vectors(reply: ColumnReply) -> Iterator[StoredReply]:
    """One for each cell. That of an input that failed means nothing."""
    models = [source.model for source in reply.sources]
    return (
        StoredReply(200, cell.tokens, models[cell.source], "", cell.packed) for cell in reply.cells
    )


def _json_of(reply: WireReply) -> bytes:
    """The provider's body as one line of JSON, or as a JSON string if it is anything else."""
    if reply.text is None:
        return reply.content
    if "json" in (reply.content_type or ""):  # With a lone surrogate, JSON travels as text.
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(reply.content), allow_nan=False).encode()
    return wire.encode(reply.text)
