"""`carpool replay`: what each caller was answered."""

from __future__ import annotations

from collections import Counter

import msgspec

from ...gateway.responses import error_event
from ...schemas.bodies import sse
from ...schemas.dialects import DIALECTS, resolve
from ...schemas.dialects.base import Embedding, Generation, Reading, Target, Vector
from ...schemas.errors import CODES, Fault, Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.stored.answer import STREAM, Answer
from ..text import printable
from .archive import PACKED, Archive, Entry, place_of
from .terminal import clock, counted, note, print_bytes, print_json

_JSON = "application/json"


class Told(msgspec.Struct, omit_defaults=True):
    v: int
    at: float
    tenant: str
    caller: str
    id: str
    outcome: str
    fingerprint: str = ""
    flight: str = ""
    http_status: int = 0
    content_type: str = ""
    error: Fault | None = None
    body: str = ""  # As text, so that parsing the line does not change a byte of it.
    gap: str = ""  # Why the answer cannot be given.


def show(archive: Archive, as_json: bool, raw: bool) -> bool:
    """False if there was a gap."""
    count, gaps = 0, Counter[str]()
    for inputs in archive.requests():
        told = tell(archive, inputs)
        count += 1
        if told.gap:
            gaps[told.gap] += 1
        if as_json:
            print_json([told])
        elif raw:
            print_bytes(told.body.encode())
        else:
            status = f"HTTP {told.http_status}" if told.http_status else "no reply"
            facts = clock(told.at), told.tenant, told.caller, told.id, told.outcome, status
            body = f"GAP: {told.gap}" if told.gap else told.body.rstrip()
            print(*map(printable, ["  ".join(facts), *body.splitlines()]), sep="\n", end="\n\n")
    note(f"Replayed {count - gaps.total():,} of {counted(count, 'request')}.")
    return report_gaps(archive, gaps)


def report_gaps(archive: Archive, gaps: Counter[str]) -> bool:
    for gap, count in gaps.items():
        note(f"Gap in {counted(count, 'request')}: {gap}.")
    for gap in archive.gaps:
        note(f"Gap: {gap}.")
    return not gaps and not archive.gaps


def gap_in(archive: Archive, entry: Entry) -> str:
    """Why `archive.answer` has none."""
    if archive.answers(entry.record.flight):
        return "the stored answer does not match the audit's hash"
    return "the answer is no longer kept"


def tell(archive: Archive, inputs: list[Entry]) -> Told:
    entry = min(inputs, key=_precedence)
    record, outcome, count = entry.record, entry.outcome, place_of(entry)[2]
    request_id = embeddings.read_input_id(outcome.id)[0] if count > 1 else outcome.id
    told = Told(
        v=1,
        at=record.at,
        tenant=record.tenant,
        caller=outcome.caller,
        id=request_id,
        outcome=record.result_of(outcome),
    )
    if count == 1:
        told.fingerprint, told.flight = record.fingerprint, record.flight
    told.error = record.error
    if record.error and record.error.code not in CODES:
        return told  # A webhook's event that was passed over gets no reply.

    told.http_status, answers = record.http_status, list[Answer]()
    for each in [entry] if record.error else inputs:
        if (answer := archive.answer(each)) is None:
            told.gap = gap_in(archive, each)
            return told
        answers.append(answer)
    if len(answers) < count and not record.error:
        told.gap = "some of its inputs are not in the audit"
    elif record.error or answers[0].body:
        _render(told, entry, answers)
    return told


def _precedence(entry: Entry) -> tuple[int, float]:
    """Which input speaks for a request: the first to fail, or else the one that cost most."""
    record = entry.record
    if record.error:
        # Once one has failed, the caller withdraws the others.
        return int(record.error.code == "cancelled"), record.at
    return {"called": 2, "joined": 3}.get(entry.outcome.result, 4), -record.at


def _render(told: Told, entry: Entry, answers: list[Answer]) -> None:
    """As the gateway does. A Kafka caller has the same bytes in its reply's `body` or `text`."""
    answer, outcome, target = answers[0], entry.outcome, _target(entry.record.url)
    dialect = DIALECTS.get(outcome.rendered or "", DIALECTS["openai"])
    if target and outcome.rendered in (None, "array"):
        dialect = target.dialect
    endpoint = target and target.endpoint
    if answer.form == "vector":
        assert isinstance(endpoint, Embedding)
        vectors = [Vector(each.body, each.tokens_in, each.reported_model) for each in answers]
        body = embeddings.render_vectors(endpoint, outcome.shape.removeprefix(PACKED), vectors)
        told.content_type = _JSON
    elif entry.partial:
        body = entry.partial + error_event(answer.reply("", "", None), dialect)
        told.http_status, told.content_type = 200, STREAM
    elif answer.error and not answer.body:
        body, told.content_type = wire.encode(dialect.error(answer.error)), _JSON
    else:
        body, told.content_type = answer.body, answer.content_type or _JSON

    if outcome.rendered == "array" and told.content_type == STREAM:
        body = sse.Array().feed(body) + (b"" if told.error else sse.Array.END)
        told.content_type = _JSON
    elif outcome.rendered == "text" and not told.error:
        assert isinstance(endpoint, Generation)
        body = read(endpoint, answer).texts.get(0, "").encode()
        told.content_type = "text/plain; charset=utf-8"
    told.body = body.decode()


def read(endpoint: Generation, answer: Answer) -> Reading:
    """What an answer or a whole stream says."""
    reading, streamed = Reading(), answer.form == "text"
    for data in map(sse.data_of, sse.Splitter().feed(answer.body)) if streamed else [answer.body]:
        if data.startswith(b"{"):
            endpoint.read(reading, msgspec.json.decode(data), streamed)
    return reading


def _target(url: str) -> Target | None:
    try:
        return resolve(url)
    except Refusal:  # It was refused before its url was read, or polled a job.
        return None
