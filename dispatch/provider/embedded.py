"""Reading the vectors from a 2xx response: those of a merged call, or of one that went whole."""

from __future__ import annotations

import json
from io import BytesIO

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.lenient import JSON_AS_TEXT
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.planning.embeddings import UNMATCHED
from ...schemas.planning.plan import Plan
from ...schemas.stored.answer import Answer, failed
from ..batching import batches
from ..batching.vectors import VectorReader
from ..call import Result
from .failures import Failures, one_line
from .http import Response
from .reception import Reception

_MAX_BATCH_BYTES = 256 * 2**20


class EmbeddedAnswers:
    def __init__(self, failures: Failures) -> None:
        self._failures, self._widths = failures, batches.Widths()

    async def read(self, response: Response, *, plans: list[Plan], reception: Reception) -> Result:
        reader, size = VectorReader(), 0
        async for chunk in response.chunks:
            size += len(chunk)
            if size > _MAX_BATCH_BYTES:
                raise OverflowError
            reader.feed(chunk)
            if room := reception.memory.room_to_read(reception, reader.size):
                await reception.pause(room)
        try:
            data = reader.parse()
            if data.get("error"):
                return self._failures.refused(response, bytes(reader.text))
            vectors = batches.answers(plans[0].target.embedding, plans, data, self._widths)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            return Result(kind="violated", answer=failed(UNMATCHED))
        total = Answer(v=1, form="none", tokens_in=sum(vector.tokens_in for vector in vectors))
        return Result(kind="answered", answer=total, vectors=vectors)

    async def read_whole(self, response: Response, *, plan: Plan, reception: Reception) -> Result:
        """The provider's own bytes. They are parsed only to see whether they may be cached."""
        reader, received = VectorReader(), BytesIO()
        async for chunk in response.chunks:
            received.write(chunk)
            if received.tell() > _MAX_BATCH_BYTES:
                raise OverflowError
            reader.feed(chunk)
            if room := reception.memory.room_to_read(reception, reader.size + received.tell()):
                await reception.pause(room)
        body, endpoint = received.getvalue(), plan.target.embedding
        try:
            data = reader.parse()
        except (ValueError, TypeError, LookupError, RecursionError):
            data = Json()
        is_complete = endpoint.is_complete(fingerprint.parse(plan.body), data)
        if data.get("error") and not is_complete:
            return self._failures.refused(response, body)
        if plan.inputs:
            return self._one_vector(plan, data)
        if not is_complete or data.get("error"):  # It may be an error in a shape of its own.
            body = self._failures.without_key(body)
        if not data:
            return self._unparsed(response, body)
        answer = Answer(
            v=1,
            form="json",
            http_status=response.status,
            body=one_line(body),
            tokens_in=endpoint.tokens(data),
            reusable=is_complete and response.status == 200 and not data.get("error"),
        )
        return Result(kind="answered", answer=answer)

    def _unparsed(self, response: Response, body: bytes) -> Result:
        """What only a lenient parser takes, such as NaN, travels as text."""
        try:
            if len(body) > MAX_BODY_BYTES:
                raise OverflowError
            json.loads(body.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            what = "answered with something other than JSON"
            return self._failures.own("failed", "bad_answer", what)
        answer = Answer(
            v=1,
            form="text",
            http_status=response.status,
            body=body,
            content_type=JSON_AS_TEXT,
        )
        return Result(kind="answered", answer=answer)

    def _one_vector(self, plan: Plan, data: Json) -> Result:
        """For an input that may not be merged, but whose caller wants a packed vector."""
        try:
            (answer,) = batches.answers(plan.target.embedding, [plan], data, self._widths)
        except (ValueError, TypeError, LookupError, OverflowError):
            return Result(kind="violated", answer=failed(UNMATCHED))
        return Result(kind="answered", answer=answer)
