"""Finding what happened to a request."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any

import msgspec

from ...client.history import Filter, Pace, look_up
from ...schemas.errors import Refusal
from ...schemas.stored.audit import AuditRecord
from ...transport.connection import Connection

# Most look-ups are for something recent, so the search widens only while it finds nothing.
_SPANS = {"the last 10 minutes": 600, "the last hour": 3600, "the last day": 86_400, "": inf}
_LONGEST_S = 30
_MAX_RECORDS = 20
_MAX_REQUESTS = 5
_MAX_CHARS = 300
_FURTHER = "The command carpool audit has no such limit."


def filter_of(query: Mapping[str, str]) -> Filter:
    id, caller, fingerprint = (query.get(name, "") for name in ("id", "caller", "fingerprint"))
    if not 0 < len(id + caller + fingerprint) <= _MAX_CHARS:
        why = f"Give an id, a caller or a fingerprint, of at most {_MAX_CHARS} characters"
        raise Refusal("invalid_request", why)
    return Filter(id=id, caller=caller, fingerprint=fingerprint.lower())


async def find(connection: Connection, wanted: Filter, pace: Pace) -> dict[str, Any]:
    note = f"The search stopped after {_LONGEST_S} s. {_FURTHER}"
    with suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_S):
            for name, span_s in _SPANS.items():
                recent = replace(wanted, since=max(0, time.time() - span_s))
                if records := await look_up(connection, recent, _MAX_RECORDS + 1, pace):
                    note = f"From {name or 'all that is kept'}."
                    if len(records) > _MAX_RECORDS:
                        note += f" Only {_MAX_RECORDS} records are shown. {_FURTHER}"
                    return {"stories": list(map(_story, records[:_MAX_RECORDS])), "note": note}
                note = f"Nothing in {name}, and the search stopped after {_LONGEST_S} s. {_FURTHER}"
            note = "Nothing found. A request is audited once it has ended."
    return {"stories": [], "note": note}


def _story(record: AuditRecord) -> dict[str, Any]:
    requests = [
        msgspec.structs.asdict(each) | {"result": record.result_of(each)}
        for each in record.requests[:_MAX_REQUESTS]
    ]
    return {
        "record": msgspec.structs.replace(record, requests=[], left=[]),
        "requests": requests,
        "more": len(record.requests) - len(requests),
    }
