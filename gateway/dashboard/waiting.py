"""Finding a request that has not ended. The audit lacks it, but `requests` has it."""

from __future__ import annotations

import time
from collections.abc import Container
from contextlib import aclosing, suppress
from typing import Any

from ...client.history import Filter, Pace
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.records import Record
from ...schemas.planning.embeddings import read_input_id
from ...schemas.planning.planner import Planner
from ...transport.connection import Connection
from ...transport.reader import Reader
from ...transport.scanning import runs_of

_MOST = 5
_RUN_BYTES = 2**20


async def find_waiting(
    connection: Connection, planner: Planner, wanted: Filter, pace: Pace, *, ended: Container[str]
) -> list[dict[str, Any]]:
    """Those with this id that are within their deadlines, and not `ended`. Never their bodies."""
    topic, needle, found = connection.topics.requests, wanted.needle, dict[str, dict[str, Any]]()
    async with (
        Reader(connection, max_bytes=_RUN_BYTES) as reader,
        aclosing(runs_of(reader, topic, since=wanted.since)) as runs,
    ):
        async for run in runs:
            await pace()
            for record in run:
                if record.value and needle in record.value:
                    with suppress(Refusal):
                        found |= _waiting(record, planner, wanted, ended)
            if len(found) >= _MOST:
                break
    return list(found.values())[:_MOST]


def _waiting(
    record: Record, planner: Planner, wanted: Filter, ended: Container[str]
) -> dict[str, dict[str, Any]]:
    """By id, since a request that was split or forwarded is in the topic more than once."""
    request_id, caller, options, body, deadline, _ = wire.read_event(record.value or b"")
    resolved, sent_at = planner.resolve_options(options), record.timestamp / 1000
    deadline = deadline or sent_at + resolved.timeout_s
    is_request = resolved.options.kind in ("request", "event")
    is_over = request_id in ended or deadline < time.time()
    if is_over or not is_request or not wanted.is_wanted_id(request_id):
        return {}
    lane = planner.plan(options, body).lane if resolved.options.kind == "request" else None
    whole_id = read_input_id(request_id)[0]
    return {
        whole_id: {
            "id": whole_id,
            "caller": caller,
            "tenant": resolved.tenant,
            "sent_at": sent_at,
            "deadline": deadline,
            "route": lane.route if lane else "",
            "model": lane.model if lane else "",
        }
    }
