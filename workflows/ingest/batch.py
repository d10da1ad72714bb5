"""`carpool batch`: OpenAI's Batch JSONL in, and its output format out."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.dialects import DIALECTS, resolve
from ...schemas.dialects.embedding import Embedding, Vector
from ...schemas.dialects.values import invalid
from ...schemas.errors import Fault, Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.planning.planner import Planner
from .formats.lines import BadRow, read_objects, with_first_row_read
from .job import FinishedRow, PlannedRow, check_paths
from .work import Row, StoredReply

_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_OTHER_PREFIX = re.compile(r"^/?(?:v1beta/openai/|api/v1/|v1/)?")


class _Request(msgspec.Struct):
    url: str
    # As it was written: the spelling of numbers and the order of keys may reach the model.
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"


class _Gathering(msgspec.Struct, array_like=True):
    """The note of an embeddings row: how to put its inputs' vectors together again."""

    url: str
    shape: str
    asked_widths: list[str | None]


_read_gathering = msgspec.json.Decoder(_Gathering).decode


class BatchJob:
    """Answers a file of requests into `out`, in the same order. Raises SetupError."""

    fatal_codes: tuple[str, ...] = ()
    in_flight = 512
    keeps_failures = True

    def __init__(self, file: Path, out: Path, *, encoding: str = "utf-8") -> None:
        self.file, self.out = file, out
        check_paths(file, out)
        self._rows = with_first_row_read(read_objects(file, encoding, _fields), file)

    def plan_rows(
        self, planner: Planner, options: dict[str, Any], is_new: Callable[[str], bool]
    ) -> Iterator[PlannedRow | BadRow]:
        for row in self._rows:
            if isinstance(row, BadRow):
                yield row
                continue
            line, fields = row
            custom_id = None
            try:
                custom_id = _custom_id(fields)
                if not is_new(f"custom_id {custom_id!r}"):
                    raise invalid("An earlier line has the same custom_id")
                request = msgspec.json.decode(wire.encode(fields), type=_Request)
                yield _plan_row(planner, options, line, custom_id, request)
            except (Refusal, msgspec.ValidationError, RecursionError) as error:
                yield BadRow(line, str(error), id=custom_id)

    def check(self, row: Row, answers: list[StoredReply]) -> Fault | None:
        if len(answers) < 2:
            return None
        widths = [len(each.body) for each in answers]
        agree = embeddings.widths_agree(widths, lambda: _read_gathering(row.note).asked_widths)
        return None if agree else embeddings.MIXED

    def write(self, file: BinaryIO, rows: Iterator[FinishedRow]) -> None:
        for each in rows:
            row, _, failure = each
            result = {
                "id": f"batch_req_{row.line}",
                "custom_id": msgspec.Raw(row.id),
                "response": _response(each),
                "error": failure
                and {"code": failure.code, "message": failure.message, "line": row.line},
            }
            file.write(wire.encode(result) + b"\n")


def _custom_id(fields: dict[str, msgspec.Raw]) -> str | int:
    try:
        return msgspec.json.decode(fields["custom_id"], type=str | int)
    except (KeyError, msgspec.DecodeError):
        raise invalid("The line needs a custom_id, as a string") from None


def _in_usual_spelling(request: _Request) -> tuple[str, bytes]:
    """The line's url and body. Azure, Groq and others write OpenAI's paths in their own ways."""
    path, body = request.url.partition("?")[0], bytes(request.body)
    for dialect in DIALECTS.values():
        if dialect.resolve(path):
            return path, body
        if alias := dialect.alias(path):
            if alias.model:
                fingerprint.parse(body)  # Refuses what is not an object.
                body = fingerprint.outgoing(body, alias.model)
            return alias.path, body
    return _OTHER_PREFIX.sub("/v1/", path, count=1), body


def _plan_row(
    planner: Planner, options: dict[str, Any], line: int, custom_id: object, request: _Request
) -> PlannedRow:
    url, body = _in_usual_spelling(request)
    plan = planner.plan(wire.write_options(options | {"url": url}), body)
    if plan.stream:
        raise invalid("A batch cannot stream")
    if not plan.inputs:
        return PlannedRow(line=line, id=custom_id, plans=[plan])
    plans = embeddings.input_plans(planner, plan)
    widths = embeddings.asked_widths(plan) if plan.inputs > 1 else []
    gathering = _Gathering(url=url, shape=plan.shape, asked_widths=widths)
    return PlannedRow(line=line, id=custom_id, plans=plans, note=wire.encode(gathering).decode())


def _response(finished: FinishedRow) -> dict[str, object] | None:
    row, answers, failure = finished
    answer = next((each for each in answers if each.error or not failure), None)
    if answer is None or not answer.body:
        return None
    body = answer.body
    if row.note and not failure:
        gathering = _read_gathering(row.note)
        endpoint = resolve(gathering.url).endpoint
        assert isinstance(endpoint, Embedding)
        vectors = [
            Vector(packed=each.body, tokens=each.tokens, model=each.model) for each in answers
        ]
        body = embeddings.render_vectors(endpoint, gathering.shape, vectors)
    request_id = row.keys.partition(" ")[0]
    return {"status_code": answer.status, "request_id": request_id, "body": msgspec.Raw(body)}
