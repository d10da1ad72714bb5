"""`carpool batch`: OpenAI's Batch JSONL in, and its output format out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec
import numpy as np

from ...schemas.bodies import fingerprint
from ...schemas.dialects import DIALECTS, resolve
from ...schemas.dialects.embedding import Embedding, Vector
from ...schemas.dialects.endpoint import SharedAs
from ...schemas.dialects.generation import Generation
from ...schemas.dialects.values import invalid
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from .answered import Answered
from .formats.blocks import Block, Row, in_blocks
from .formats.files import File
from .formats.json_rows import read_objects
from .formats.lines import read_pieces
from .job import Job, Paths, Planned
from .numbering import Numbering, digests_of
from .reuse import is_lasting, key_of, stays_true

_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_OTHER_PREFIX = re.compile(r"^/?(?:v1beta/openai/|api/v1/|v1/)?")


class _Request(msgspec.Struct):
    url: str
    # As it was written: the spelling of numbers and the order of keys may reach the model.
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"


class _Note(NamedTuple):
    """What is needed to write a row's response."""

    url: str
    request_id: str
    # For embeddings: how to put the inputs' vectors together again.
    shape: str
    asked_widths: list[str | None]


class BatchJob(Job):
    """Answers files of requests into `out`, in the same order. Raises SetupError."""

    keeps_failures = True

    def __init__(self, source: Paths, out: Path, *, encoding: str = "utf-8") -> None:
        super().__init__(out)
        self._find_files(source, format=None, encoding=encoding)
        self._custom_ids = Numbering()
        self._rows_written = 0
        self._begin_reading(chain.from_iterable(map(self._read_file, self.files)))

    def _read_file(self, file: File) -> Iterator[Block]:
        with file.open() as data:
            for rows in in_blocks(read_objects(file, read_pieces(file, data), _fields)):
                yield self._block(file, rows)

    def _block(self, file: File, rows: list[Row]) -> Block:
        ids = [_custom_id(row.value) for row in rows]
        bad = {
            place: row.why_bad or "The line needs a custom_id, as a string"
            for place, row in enumerate(rows)
            if ids[place] is None
        }
        _, is_first = self._custom_ids.number(digests_of(map(repr, ids)))
        for place in np.flatnonzero(~is_first).tolist():
            bad.setdefault(place, "An earlier line has the same custom_id")
        requests = [wire.encode(row.value) for row in rows]
        lines = [row.line for row in rows]
        return Block(file=str(file), lines=lines, ids=ids, needed=[requests], bad=bad)

    def plan(self, block: Block, planner: Planner, options: dict[str, Any]) -> Planned:
        lasting: list[bool] = []
        planned = Planned(keys=[], plans=[], counts=[], lasting=lasting)
        for place, (custom_id, line) in enumerate(zip(block.ids, block.needed[0], strict=True)):
            plans, note = list[Plan](), None
            if place not in block.bad:
                try:
                    request = msgspec.json.decode(line, type=_Request)
                    plans, note = _plan_row(planner, options, custom_id, request)
                except (Refusal, msgspec.ValidationError, RecursionError) as error:
                    block.bad[place] = str(error)
            planned.plans += plans
            planned.keys += [key_of(each, custom_id) for each in plans]
            lasting += map(is_lasting, plans)
            planned.counts.append(len(plans))
            planned.notes.append(note)
        return planned

    def write(self, file: BinaryIO, blocks: Iterator[Answered]) -> None:
        for answered in blocks:
            block = answered.block
            for place, (line, custom_id) in enumerate(zip(block.lines, block.ids, strict=True)):
                response = _response(answered, place)
                failure = answered.failures.get(place)
                self._rows_written += 1
                result = {
                    "id": f"batch_req_{line if len(self.files) == 1 else self._rows_written}",
                    "custom_id": custom_id,
                    "response": response,
                    "error": failure
                    and {"code": failure.code, "message": failure.message, "line": line},
                }
                file.write(wire.encode(result) + b"\n")


def _custom_id(fields: dict[str, msgspec.Raw]) -> str | int | None:
    try:
        return msgspec.json.decode(fields["custom_id"], type=str | int)
    except (KeyError, msgspec.DecodeError):
        return None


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
    planner: Planner, options: dict[str, Any], custom_id: object, request: _Request
) -> tuple[list[Plan], _Note]:
    url, body = _in_usual_spelling(request)
    if resolve(url).endpoint.shared_as is SharedAs.NEVER:
        raise invalid(f"A batch holds requests to a model, and {url[:200]} is only passed through")
    plan = planner.plan(wire.write_options(options | {"url": url}), body)
    if plan.stream:
        raise invalid("A batch cannot stream")
    plans = embeddings.input_plans(planner, plan) if plan.inputs else [plan]
    return plans, _Note(
        url=url,
        request_id=key_of(plans[0], custom_id),
        shape=plan.shape if plan.inputs else "",
        asked_widths=embeddings.asked_widths(plan) if plan.inputs > 1 else [],
    )


def _response(answered: Answered, place: int) -> dict[str, object] | None:
    """None if the provider said nothing that is of use."""
    replies, failed = answered.replies(place), place in answered.failures
    reply = next((each for each in replies if each.error or not failed), None)
    if reply is None or not reply.body:
        return None
    note: _Note = answered.notes[place]
    body, endpoint = reply.body, resolve(note.url).endpoint
    if isinstance(endpoint, Generation) and not stays_true(endpoint, body):
        answered.use_once(place)
    if isinstance(endpoint, Embedding) and note.shape and not failed:
        widths = [len(each.body) for each in replies]
        if not embeddings.widths_agree(widths, lambda: note.asked_widths):
            return answered.reject(place, embeddings.MIXED)
        vectors = [Vector(packed=r.body, tokens=r.tokens, model=r.model) for r in replies]
        body = embeddings.render_vectors(endpoint, note.shape, vectors)
    return {"status_code": reply.status, "request_id": note.request_id, "body": msgspec.Raw(body)}
