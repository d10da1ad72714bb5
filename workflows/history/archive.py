"""Audited requests beside their prompts and answers, on disk so that any amount fits."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import msgspec

from ...schemas.dialects import resolve
from ...schemas.events.wire import TICKET, change_options, encode
from ...schemas.planning.embeddings import read_input_id
from ...schemas.planning.plan import PACKED, Plan
from ...schemas.planning.planner import Planner
from ...schemas.stored.answer import Answer, read_answer, write_answer
from ...schemas.stored.audit import SERVED, AuditRecord, Outcome, read_audit

_NO_BODY = ("", sha256().hexdigest())

# `whole` names what its caller saw as one request, which for embeddings has many `inputs`.
_TABLES = """
CREATE TABLE entries (
    whole TEXT, input INT, inputs INT, at REAL, record BLOB, partial BLOB,
    tenant TEXT, caller TEXT, id TEXT, fingerprint TEXT, partition INT, offset INT,
    flight TEXT, has_body INT, asked INT, failed INT, PRIMARY KEY (whole, input)
);
CREATE INDEX by_flight ON entries (flight);
CREATE INDEX by_name ON entries (tenant, caller, id) WHERE failed;
CREATE TABLE answers (flight TEXT, digest TEXT, partition INT, offset INT, value BLOB,
    PRIMARY KEY (flight, digest));
CREATE TABLE prompts (fingerprint TEXT PRIMARY KEY, options BLOB, body BLOB);
CREATE TABLE marks (kind TEXT, name TEXT, PRIMARY KEY (kind, name));
"""


class Entry(NamedTuple):
    """One request, or one input of a request."""

    record: AuditRecord  # With no other request in it.
    partial: bytes = b""  # What it had of a stream before it failed.

    @property
    def outcome(self) -> Outcome:
        return self.record.requests[0]

    @property
    def has_body(self) -> bool:
        return self.record.answer_hash not in _NO_BODY

    @property
    def was_asked(self) -> bool:
        """Whether it had a prompt, unlike a poll of a job, and a provider's answer to it."""
        return self.has_body and self.outcome.result in SERVED

    def matches(self, answer: Answer) -> bool:
        """Whether these are the bytes that were audited."""
        record = self.record
        if answer.form == "vector" and record.kind == "ticket":  # It audits what it delivered.
            content = answer.content(self.outcome.shape, resolve(record.url).endpoint)
            return sha256(content).hexdigest() == record.answer_hash
        return answer.digest == record.answer_hash


class Prompt(NamedTuple):
    """One of the requests that have a fingerprint."""

    options: bytes
    body: bytes


def without_ticket(planner: Planner, plan: Plan) -> Plan:
    """The same question, with no idempotency key, job or webhook to tie it to one occasion."""
    if not plan.resolved.ticket:
        return plan
    options = change_options(plan.resolved.raw, idempotency_key=None, job=None, source=None)
    return planner.plan(options, plan.body)


def entries_of(records: Iterable[AuditRecord]) -> Iterator[Entry]:
    """An entry for each request of each record, except for tickets' child requests."""
    for record in records:
        for outcome in record.requests:
            if not outcome.caller.startswith(TICKET):
                yield Entry(
                    msgspec.structs.replace(record, requests=[outcome], left=[], attempts=[])
                )


class Place(NamedTuple):
    """Where an entry stands in what its caller saw as one request."""

    whole: str  # A name for that request.
    input: int
    inputs: int


def place_of(entry: Entry) -> Place:
    record, outcome = entry.record, entry.outcome
    if outcome.shape.startswith(PACKED):
        parent, index, count = read_input_id(outcome.id)
        if count > 1:
            whole = repr((record.tenant, outcome.caller, parent, count))
            return Place(whole=whole, input=index, inputs=count)
    whole = repr((record.tenant, outcome.caller, outcome.id, outcome.offset, record.at))
    return Place(whole=whole, input=0, inputs=1)


def _row_of(entry: Entry) -> tuple[object, ...]:
    """In the order of the columns of `entries`."""
    record, outcome, place = entry.record, entry.outcome, place_of(entry)
    return (
        place.whole,
        place.input,
        place.inputs,
        record.at,
        encode(record),
        entry.partial,
        record.tenant,
        outcome.caller,
        outcome.id,
        record.fingerprint,
        record.partition,
        outcome.offset,
        record.flight,
        entry.has_body,
        entry.was_asked,
        bool(record.error),
    )


class Archive:
    """A temporary database that `source` fills, and the other modules here read. Close it."""

    def __init__(self) -> None:
        # A nameless database has no file that another user could open, or a crash leave behind.
        self.db = sqlite3.connect("")
        self.db.executescript(_TABLES)
        self.policy = b""  # The workers', which gave the prompts their fingerprints.
        self.gaps: list[str] = []  # Those that belong to no one request.

    def close(self) -> None:
        self.db.close()

    def add_entries(self, entries: Iterable[Entry]) -> None:
        rows = map(_row_of, entries)
        self.db.executemany(f"INSERT OR IGNORE INTO entries VALUES ({','.join('?' * 16)})", rows)

    def add_answer(self, answer: Answer) -> None:
        """A flight has two if a worker that had been replaced finished it as well."""
        row = answer.flight, answer.digest, answer.partition, answer.first, write_answer(answer)
        self.db.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?)", row)

    def add_prompt(self, fingerprint: str, prompt: Prompt) -> None:
        self.db.execute(
            "INSERT OR IGNORE INTO prompts VALUES (?, ?, ?)",
            (fingerprint, prompt.options, prompt.body),
        )

    def incomplete(self) -> set[str]:
        """The requests of which a filter has let through only some inputs."""
        query = "SELECT whole FROM entries WHERE inputs > 1 GROUP BY whole HAVING count(*) < inputs"
        return {whole for (whole,) in self.db.execute(query)}

    def has_flight(self, flight: str) -> bool:
        """Given a block's name, whether it has the flight of any of its vectors."""
        query = "SELECT 1 FROM entries WHERE (flight = ? OR flight BETWEEN ? AND ?) AND has_body"
        return bool(self.db.execute(query, (flight, f"{flight}.0", f"{flight}.:")).fetchone())

    def first_time(self, kind: str, name: str) -> bool:
        """Whether this archive has not been asked about this kind and name before."""
        query = "INSERT OR IGNORE INTO marks VALUES (?, ?)"
        return bool(self.db.execute(query, (kind, name)).rowcount)

    def record_of(self, entry: Entry) -> AuditRecord | None:
        """This archive's record of another archive's entry."""
        query = "SELECT record FROM entries WHERE whole = ? AND input = ?"
        place = place_of(entry)
        row = self.db.execute(query, (place.whole, place.input)).fetchone()
        return row and read_audit(row[0])

    def flights(self) -> Iterator[tuple[Entry, int]]:
        """The first request that got each answer, and how many got it."""
        query = (
            "SELECT record, min(at), count(*) FROM entries WHERE asked GROUP BY flight ORDER BY 2"
        )
        for record, _, requests in self.db.execute(query):
            yield Entry(read_audit(record)), requests

    def entries(self) -> Iterator[Entry]:
        for inputs in self.requests():
            yield from inputs

    def requests(self) -> Iterator[list[Entry]]:
        """Each request's entries, in the order in which the requests ended."""
        rows = self.db.execute(
            "SELECT whole, record, partial FROM entries "
            "JOIN (SELECT whole, max(at) AS ended, min(rowid) AS seen FROM entries GROUP BY whole) "
            "USING (whole) ORDER BY ended, seen, input"
        )
        for _, group in groupby(rows, itemgetter(0)):
            yield [Entry(read_audit(record), partial) for _, record, partial in group]

    def answers(self, flight: str) -> list[Answer]:
        rows = self.db.execute("SELECT value FROM answers WHERE flight = ?", (flight,))
        return [read_answer(value) for (value,) in rows]

    def answer(self, entry: Entry) -> Answer | None:
        """None if its body is missing."""
        record = entry.record
        answer = Answer(v=1, form="none")
        if entry.has_body:
            answer = next(filter(entry.matches, self.answers(record.flight)), None)
        if answer:
            answer.http_status, answer.error = record.http_status, record.error
            answer.flight, answer.route = record.flight, record.route
        return answer

    def why_no_answer(self, entry: Entry) -> str:
        """For an entry for which `answer` gives None."""
        if self.answers(entry.record.flight):
            return "the stored answer does not match the audit's hash"
        return "the answer is no longer kept"

    def prompt(self, entry: Entry) -> Prompt | None:
        query = "SELECT options, body FROM prompts WHERE fingerprint = ?"
        row = self.db.execute(query, (entry.record.fingerprint,)).fetchone()
        return row and Prompt(options=row[0], body=row[1])
