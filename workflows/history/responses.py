"""Rebuilding the response that each caller got, byte for byte."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ...gateway.responses import error_event
from ...schemas.bodies import sse
from ...schemas.bodies.lenient import JSON_TYPE, NOT_JSON, read_json, well_formed
from ...schemas.dialects import DEFAULT_DIALECT, DIALECTS, resolve
from ...schemas.dialects.base import Target
from ...schemas.dialects.embedding import Embedding, Vector
from ...schemas.dialects.generation import Generation, Reading
from ...schemas.dialects.values import obj
from ...schemas.errors import CODES, Fault, Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.planning.blame import naming_input
from ...schemas.planning.plan import PACKED
from ...schemas.stored.answer import STREAM, Answer
from .archive import Archive, Entry, place_of


class RecordedResponse(msgspec.Struct, omit_defaults=True):
    """What one caller was answered. It is a line of `carpool replay --json`."""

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
    encoding: str | None = None  # `base64`, if the answer was not text.
    gap: str = ""  # Why the answer cannot be given.


def recorded_responses(archive: Archive) -> Iterator[RecordedResponse]:
    """One for each request, in the order in which they ended."""
    return (response_to(archive, inputs) for inputs in archive.requests())


def response_to(archive: Archive, inputs: list[Entry]) -> RecordedResponse:
    """The response to one request, from the entries of all its inputs."""
    entry = min(inputs, key=_precedence)
    record, outcome, count = entry.record, entry.outcome, place_of(entry).inputs
    request_id = embeddings.read_input_id(outcome.id)[0] if count > 1 else outcome.id
    response = RecordedResponse(
        v=1,
        at=record.at,
        tenant=record.tenant,
        caller=outcome.caller,
        id=request_id,
        outcome=record.result_of(outcome),
    )
    if count == 1:
        response.fingerprint, response.flight = record.fingerprint, record.flight
    response.error = record.error
    if record.error and record.error.code not in CODES:
        return response  # A webhook's event that was passed over gets no reply.

    response.http_status, answers = record.http_status, list[Answer]()
    for each in [entry] if record.error else inputs:
        answer = archive.answer(each)
        if answer is None:
            response.gap = archive.why_no_answer(each)
            return response
        answers.append(answer)
    if len(answers) < count and not record.error:
        response.gap = "some of its inputs are not in the audit"
    elif record.error or answers[0].body:
        _render(response, entry, answers)
    return response


def _precedence(entry: Entry) -> tuple[int, float]:
    """Which input speaks for a request: the first to fail, or else the one that cost most."""
    record = entry.record
    if record.error:
        # Once one has failed, the caller withdraws the others.
        return int(record.error.code == "cancelled"), record.at
    return {"called": 2, "joined": 3}.get(entry.outcome.result, 4), -record.at


def _render(response: RecordedResponse, entry: Entry, answers: list[Answer]) -> None:
    """As the gateway does. A Kafka caller has the same bytes in its reply's `body` or `text`."""
    answer, outcome, target = answers[0], entry.outcome, _target(entry.record.url)
    dialect = DIALECTS.get(outcome.rendered or "", DEFAULT_DIALECT)
    if target and outcome.rendered in (None, "array"):
        dialect = target.dialect
    endpoint = target and target.endpoint
    if answer.form == "vector":
        assert isinstance(endpoint, Embedding)
        vectors = [
            Vector(packed=each.body, tokens=each.tokens_in, model=each.reported_model)
            for each in answers
        ]
        body = embeddings.render_vectors(endpoint, outcome.shape.removeprefix(PACKED), vectors)
        response.content_type = JSON_TYPE
    elif entry.partial:
        body = entry.partial + error_event(answer.reply("", "", None), dialect)
        response.http_status, response.content_type = 200, STREAM
    elif answer.error and not answer.body:
        body, response.content_type = wire.encode(dialect.error(answer.error)), JSON_TYPE
    else:
        body, response.content_type = answer.body, answer.content_type or JSON_TYPE
        if answer.error and (place := place_of(entry)).inputs > 1:
            named = naming_input(answer.reply("", "", None), place.input)
            body, response.error = named.content, named.error
        response.encoding = answer.encoding

    if outcome.rendered == "array" and response.content_type == STREAM:
        body = sse.Array().feed(body) + (b"" if response.error else sse.Array.END)
        response.content_type = JSON_TYPE
    elif outcome.rendered == "text" and not response.error:
        assert isinstance(endpoint, Generation)
        body = read_generation(endpoint, answer).texts.get(0, "").encode()
        response.content_type = "text/plain; charset=utf-8"
    response.body = body.decode()


def read_generation(endpoint: Generation, answer: Answer) -> Reading:
    """What an answer or a whole stream says."""
    reading, streamed = Reading(), answer.content_type == STREAM
    for data in map(sse.data_of, sse.Splitter().feed(answer.body)) if streamed else [answer.body]:
        with suppress(*NOT_JSON):
            endpoint.read(reading, obj(read_json(data)), streamed)
    reading.texts = {index: well_formed(text) for index, text in reading.texts.items()}
    for call in reading.calls.values():
        call[:] = map(well_formed, call)
    return reading


def _target(url: str) -> Target | None:
    try:
        return resolve(url)
    except Refusal:  # It was refused before its url was read, or polled a job.
        return None
