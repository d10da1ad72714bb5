"""Reading the vectors of a merged call from a 2xx response."""

from __future__ import annotations

from ...schemas.errors import fault
from ...schemas.planning.plan import Plan
from ...schemas.stored.answer import Answer, failed
from ..batching import batches
from ..batching.vectors import VectorReader
from ..call import Result
from .failures import Failures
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
            why = "The provider's vectors do not match the inputs in number, order or width"
            return Result(kind="violated", answer=failed(fault("bad_answer", why)))
        total = Answer(v=1, form="none", tokens_in=sum(vector.tokens_in for vector in vectors))
        return Result(kind="answered", answer=total, vectors=vectors)
