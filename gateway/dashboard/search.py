"""Finding what happened to a request."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from heapq import nlargest
from math import inf
from typing import Any

import msgspec
from aiokafka.errors import KafkaError

from ...client.caller import Caller
from ...client.history import Filter, History, Pace, children_of
from ...schemas.errors import Refusal
from ...schemas.settings.environment import SetupError
from ...schemas.stored.audit import AuditRecord
from .waiting import find_waiting

# Most look-ups are for something recent, so the search widens only while it finds nothing.
_SPANS = {"the last 10 minutes": 600, "the last hour": 3600, "the last day": 86_400, "": inf}
_LONGEST_S = 30
_MAX_RECORDS = 20
_MAX_REQUESTS = 5
_MAX_CHARS = 300
_MAX_ENDED = 50_000  # More than one request's inputs.
_FURTHER = "The command carpool audit has no such limit."
_MAY_NOT_READ = "To find requests that still wait, the gateway must be allowed to read requests."


def filter_of(query: Mapping[str, str]) -> Filter:
    given = {name: query.get(name, "") for name in ("id", "caller", "fingerprint", "failure")}
    if not 0 < len("".join(given.values())) <= _MAX_CHARS:
        why = "Give an id, a caller, a fingerprint or a failure's code"
        raise Refusal("invalid_request", f"{why}, of at most {_MAX_CHARS} characters")
    return Filter(
        id=given["id"],
        caller=given["caller"],
        fingerprint=given["fingerprint"].lower(),
        failure=given["failure"].lower(),
    )


class Search:
    """One look-up. It keeps the latest records, but for one id those with errors come first."""

    def __init__(self, caller: Caller, wanted: Filter, pace: Pace) -> None:
        self._caller, self._wanted, self._pace = caller, wanted, pace
        self._records: list[AuditRecord] = []
        self._waiting: list[dict[str, Any]] = []
        self._count = 0
        self._ended: set[str] = set()  # Ids.
        self._may_be_waiting = bool(wanted.id)
        self._notes: list[str] = []

    async def run(self) -> dict[str, Any]:
        """Raises SetupError or KafkaError if the audit cannot be read."""
        try:
            async with asyncio.timeout(_LONGEST_S):
                note = await self._widen()
        except TimeoutError:
            note = f"The search stopped after {_LONGEST_S} s, and may lack records. {_FURTHER}"
        if self._count > _MAX_RECORDS:
            which = "errors first" if self._wanted.id else "the latest"
            note += f" {_MAX_RECORDS} of {self._count:,} records are shown, {which}."
        if self._wanted.id:  # One request's records are a story, told in order.
            self._records.sort(key=lambda record: (-self._rank(record)[0], record.at))
        return {
            "stories": list(map(_story, self._records)),
            "waiting": self._waiting,
            "note": " ".join([note, *self._notes]),
        }

    async def _widen(self) -> str:
        for name, span_s in _SPANS.items():
            recent = replace(self._wanted, since=max(0, time.time() - span_s))
            await self._read(recent)
            for children in children_of(self._records, since=recent.since):
                await self._read(children)
            # Other inputs may still wait, or a retry under the caller's own id.
            if self._may_be_waiting and self._wanted.id not in self._ended and span_s < inf:
                await self._find_waiting(recent)
            if self._waiting:
                return "Part of it has not ended." if self._records else "It has not ended."
            if self._records:
                return f"From {name or 'all that is kept'}."
        return "Nothing found."

    async def _read(self, wanted: Filter) -> None:
        history = History(self._caller.connection, wanted, self._pace)
        async with aclosing(history.scan()) as runs:
            async for run in runs:
                self._count += len(run)
                self._records = nlargest(_MAX_RECORDS, [*self._records, *run], key=self._rank)
                if self._may_be_waiting:
                    self._ended.update(each.id for record in run for each in record.requests)
                    self._may_be_waiting = len(self._ended) <= _MAX_ENDED

    def _rank(self, record: AuditRecord) -> tuple[int, float]:
        if not (self._wanted.id and record.error):
            return 0, record.at
        # A request's other inputs are cancelled because of the one that failed.
        return 1 if record.error.code == "cancelled" else 2, record.at

    async def _find_waiting(self, wanted: Filter) -> None:
        caller = self._caller
        try:
            self._waiting = await find_waiting(
                caller.connection, caller.planner, wanted, self._pace, ended=self._ended
            )
        except (SetupError, KafkaError):
            self._may_be_waiting = False
            self._notes.append(_MAY_NOT_READ)


def _story(record: AuditRecord) -> dict[str, Any]:
    requests = [
        msgspec.structs.asdict(each) | {"result": record.result_of(each)}
        for each in record.requests[-_MAX_REQUESTS:]
    ]
    return {
        "record": msgspec.structs.replace(record, requests=[], left=[]),
        "requests": requests,
        "more": len(record.requests) - len(requests),
    }
