"""Filling an archive from the topics. It only reads them."""

from __future__ import annotations

from contextlib import aclosing, suppress
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import msgspec

from ...client.history import Filter, History
from ...client.replies import PartialReplies, reply_in
from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.records import Record
from ...schemas.events.topics import partition_of
from ...schemas.planning.inputs import body_of
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import planner_for
from ...schemas.stored.answer import Answer
from ...schemas.stored.blocks import Block
from ...schemas.stored.results import read_result
from ...transport.connection import Connection
from ...transport.reader import Reader
from ...transport.scanning import records_of
from ...transport.session import read_cluster
from ..text import counted
from .archive import Archive, Prompt, entries_of, place_of

# Nearly every answer is stored within this time before it is given.
_RECENT_S = 3600
_PROMPTS_AT_ONCE = 2000
_PROMPT_BYTES = 32 * 2**20

_UNANSWERED = (
    "SELECT min(at) FROM entries WHERE has_body AND flight NOT IN (SELECT flight FROM answers)"
)
# The latest request with each fingerprint is the likeliest to be kept still. A repeat that a
# gateway answered was never written, but the request that began its flight was.
_PLACES = """
SELECT partition, offset, fingerprint, tenant, at FROM (
    SELECT partition, offset, fingerprint, tenant, at, max(rank) FROM (
        SELECT partition, offset, fingerprint, tenant, at, at AS rank FROM entries
        WHERE offset >= 0 AND asked
        UNION ALL
        SELECT a.partition, a.offset, e.fingerprint, e.tenant, e.at, 0
        FROM entries e JOIN answers a USING (flight) WHERE e.offset < 0
    ) GROUP BY fingerprint
) ORDER BY partition, offset
"""


async def gather(
    archive: Archive, connection: Connection, wanted: Filter, *, prompts: bool
) -> None:
    """Add the requests that match, with what Kafka still has of their answers and prompts."""
    await gather_entries(archive, connection, wanted)
    async with Reader(connection) as reader:
        await _gather_answers(archive, connection, reader)
        await _gather_partials(archive, connection, reader)
        if prompts:
            await _gather_prompts(archive, connection, reader)


async def gather_entries(archive: Archive, connection: Connection, wanted: Filter) -> None:
    """Add the requests that match. If one input of a request matches, all its inputs are added."""
    history = History(connection, wanted)
    async with aclosing(history.scan()) as runs:
        async for records in runs:
            archive.add_entries(entries_of(records))
    if history.unreadable:
        archive.gaps.append(f"{counted(history.unreadable, 'audit record')} could not be read")
    if history.trimmed:
        archive.gaps.append("The start of the range is older than what the audit still holds")
    if incomplete := archive.incomplete():
        rest = History(connection, Filter(tenant=wanted.tenant, caller=wanted.caller))
        async with aclosing(rest.scan()) as runs:
            async for records in runs:
                archive.add_entries(
                    e for e in entries_of(records) if place_of(e).whole in incomplete
                )


async def _gather_answers(archive: Archive, connection: Connection, reader: Reader) -> None:
    for reach_s in (_RECENT_S, float("inf")):
        for topic in (connection.topics.results, connection.topics.kept):
            (earliest,) = archive.db.execute(_UNANSWERED).fetchone()
            if earliest is None:
                return
            async for record in records_of(reader, topic, since=earliest - reach_s):
                with suppress(*UNREADABLE):
                    if archive.has_flight((record.key or b"").decode()):
                        for answer in _answers_in(record):
                            if answer.body and archive.has_flight(answer.flight):
                                archive.add_answer(answer)


def _answers_in(record: Record) -> list[Answer]:
    result = read_result(record.value or b"")
    if isinstance(result, Block):
        return result.answers()
    return [result] if isinstance(result, Answer) else []


async def _gather_partials(archive: Archive, connection: Connection, reader: Reader) -> None:
    """A stream that broke off is not a stored answer. Only its callers' replies hold its start."""
    db = archive.db
    callers = (
        "SELECT tenant, caller, min(at) FROM entries WHERE failed AND flight != '' GROUP BY 1, 2"
    )
    named = "WHERE failed AND tenant = ? AND caller = ? AND id = ? AND flight = ?"
    for tenant, rows in groupby(db.execute(callers).fetchall(), itemgetter(0)):
        topic, failed_at = connection.topics.replies(tenant), {c: at for _, c, at in rows}
        count = len(await reader.partitions(topic))
        partitions = {partition_of(caller, count) for caller in failed_at}
        flights: dict[tuple[str, str], str] = {}  # Of the streams that failed, by caller and id.
        streams = PartialReplies[tuple[str, str]]()
        since = min(failed_at.values()) - _RECENT_S
        async for record in records_of(reader, topic, since=since, partitions=partitions):
            part = reply_in(record) if b'"status":"part"' in (record.value or b"") else None
            if part is None:
                continue
            for request_id in (part.id, *part.also):
                request, values = (
                    (part.caller, request_id),
                    (tenant, part.caller, request_id, part.flight),
                )
                # Only a stream's first part names its flight.
                if part.flight and db.execute(f"SELECT 1 FROM entries {named}", values).fetchone():
                    flights.setdefault(request, part.flight)
                if request in flights:
                    streams.add_to_first_attempt(request, part)
        for (caller, request_id), flight in flights.items():
            text = streams.text_so_far((caller, request_id))
            db.execute(
                f"UPDATE entries SET partial = ? {named}",
                (text, tenant, caller, request_id, flight),
            )


async def _gather_prompts(archive: Archive, connection: Connection, reader: Reader) -> None:
    archive.policy = (await read_cluster(connection)).policy
    topic = connection.topics.requests
    for partition, rows in groupby(archive.db.execute(_PLACES), itemgetter(0)):
        remaining = (
            _Place(offset=offset, fingerprint=fingerprint, tenant=tenant, audited_at=at)
            for _, offset, fingerprint, tenant, at in rows
        )
        while places := list(islice(remaining, _PROMPTS_AT_ONCE)):
            while places:  # One fetch holds only so many bytes.
                offsets = [each.offset for each in places]
                found = await reader.fetch(topic, partition, offsets, _PROMPT_BYTES)
                for place in places:
                    if prompt := _prompt(place, found.get(place.offset), archive.policy):
                        archive.add_prompt(place.fingerprint, prompt)
                places = [each for each in places if each.offset not in found]


class _Place(NamedTuple):
    offset: int
    fingerprint: str
    tenant: str
    audited_at: float


def _prompt(place: _Place, record: Record | None, policy: bytes) -> Prompt | None:
    """Nothing if Kafka no longer has it, even if another request has come to be in its place."""
    with suppress(Refusal):
        _, _, options, body, _, _ = wire.read_event((record.value if record else None) or b"")
        assert record is not None
        given = msgspec.json.decode(options)
        if given.get("kind") == "event":
            return None  # Only a worker can render it.
        if "column" in given:
            return _prompt_in_column(place, options, body, policy)
        sent_before = record.timestamp / 1000 <= place.audited_at
        if sent_before and (given.get("tenant") or "default") == place.tenant:
            return Prompt(options, body)
        # The clock of its producer may be ahead.
        if planner_for(policy).plan(options, body).fingerprint == place.fingerprint:
            return Prompt(options, body)
    return None


@lru_cache(maxsize=16)  # Each of a column's inputs asks for it.
def _column_plan(options: bytes, body: bytes, policy: bytes) -> Plan:
    return planner_for(policy).plan(options, body)


def _prompt_in_column(place: _Place, options: bytes, body: bytes, policy: bytes) -> Prompt | None:
    plan = _column_plan(options, body, policy)
    if not plan.column or place.fingerprint not in plan.column.fingerprints:
        return None
    own = body_of(plan, plan.column, [plan.column.fingerprints.index(place.fingerprint)])
    return Prompt(wire.change_options(options, column=None), own)
