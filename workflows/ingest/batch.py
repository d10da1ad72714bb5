"""`carpool batch`: OpenAI's Batch JSONL in, and its output format out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from ...schemas.dialects import resolve
from ...schemas.dialects.base import Embedding, Vector, invalid
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.planning.planner import Planner
from .job import Asked, Finished
from .lines import Bad, begun, read_objects

_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Request(msgspec.Struct):
    url: str
    # As it was written: the spelling of numbers and the order of keys may reach the model.
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"


class BatchJob:
    stoppers: tuple[str, ...] = ()
    keeps_failures = True

    def __init__(self, file: Path, out: Path, encoding: str) -> None:
        self.file, self.out = file, out
        self._rows = read_objects(file, encoding, _fields)

    def open(self) -> None:
        self._rows = begun(self._rows, self.file)

    def ask(
        self, planner: Planner, options: dict[str, Any], is_new: Callable[[str], bool]
    ) -> Iterator[Asked | Bad]:
        for row in self._rows:
            if isinstance(row, Bad):
                yield row
                continue
            line, fields = row
            custom_id = None
            try:
                custom_id = _custom_id(fields)
                if not is_new(f"custom_id {custom_id!r}"):
                    raise invalid("An earlier line has the same custom_id")
                request = msgspec.json.decode(wire.encode(fields), type=_Request)
                yield _asked(planner, options, line, custom_id, request)
            except (Refusal, msgspec.ValidationError, RecursionError) as error:
                yield Bad(line, str(error), custom_id)

    def write(self, file: BinaryIO, rows: Iterator[Finished]) -> None:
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


def _asked(
    planner: Planner, options: dict[str, Any], line: int, custom_id: object, request: _Request
) -> Asked:
    plan = planner.plan(wire.write_options(options | {"url": request.url}), bytes(request.body))
    if plan.stream:
        raise invalid("A batch cannot stream")
    if not plan.inputs:
        return Asked(line, custom_id, [plan])
    plans = embeddings.input_plans(planner, plan)
    return Asked(line=line, id=custom_id, plans=plans, note=f"{plan.shape} {request.url}")


def _response(finished: Finished) -> dict[str, object] | None:
    row, answers, failure = finished
    answer = next((each for each in answers if each.error or not failure), None)
    if answer is None or not answer.body:
        return None
    body = answer.body
    if row.note and not failure:
        shape, url = row.note.split(" ", 1)
        endpoint = resolve(url).endpoint
        assert isinstance(endpoint, Embedding)
        vectors = [Vector(each.body, each.tokens, each.model) for each in answers]
        body = embeddings.render_vectors(endpoint, shape, vectors)
    request_id = row.keys.partition(" ")[0]
    return {"status_code": answer.status, "request_id": request_id, "body": msgspec.Raw(body)}
