"""Reading a generated answer from a 2xx response, whole or as a stream."""

from __future__ import annotations

import msgspec

from ...schemas.bodies import sse
from ...schemas.bodies.transcript import Transcript
from ...schemas.dialects.generation import Reading
from ...schemas.dialects.values import obj
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.planning.plan import Plan
from ...schemas.stored.answer import STREAM, Answer
from ..call import Result
from .failures import UNREADABLE, Failures, one_line
from .http import Lost, Response
from .reception import Reception


class GeneratedAnswers:
    def __init__(self, failures: Failures) -> None:
        self._failures = failures

    async def read(self, response: Response, *, plan: Plan, reception: Reception) -> Result:
        if plan.stream and "json" not in response.headers.get("content-type", ""):
            return await self._read_stream(plan, response, reception)
        whole = await reception.read(response, MAX_BODY_BYTES)
        return self._read_whole(plan, response, whole, reception)

    def _read_whole(
        self, plan: Plan, response: Response, body: bytes, reception: Reception
    ) -> Result:
        endpoint = plan.target.generation
        try:
            data = obj(msgspec.json.decode(body))
        except UNREADABLE:
            return self._failures.own(
                "failed", "bad_answer", "answered with something other than JSON"
            )
        reading = Reading()
        endpoint.read(reading, data, streamed=False)
        reception.tool_ran = endpoint.ran_a_tool(data)
        if data.get("error") or reading.failed:
            return self._failures.refused(response, body)
        answer = Answer(v=1, form="json", http_status=response.status, body=one_line(body))
        if response.status == 202:  # The provider has made a job of it; sending again pays again.
            return Result(kind="answered", answer=answer)
        if not reading.ended or plan.stream:
            return self._failures.own("failed", "bad_answer", "answered without a result")
        return _answered(plan, reading, answer, reception)

    async def _read_stream(self, plan: Plan, response: Response, reception: Reception) -> Result:
        """Emit events as they come, but hold back those that would end the stream as a success."""
        endpoint = plan.target.generation
        reading, splitter = Reading(), sse.Splitter()
        memory, transcript = reception.memory, Transcript()
        reception.transcript = transcript
        unsent = bytearray()
        size = 0

        def take(event: bytes) -> bytes | None:
            """Add an event, or give back its payload if it is an error."""
            data = sse.data_of(event)
            if data == b"[DONE]":
                reading.closing = True
            elif data:
                try:
                    parsed = obj(msgspec.json.decode(data))
                except UNREADABLE:
                    raise Lost("an event that is not JSON") from None
                endpoint.read(reading, parsed, streamed=True)
                reception.tool_ran |= endpoint.ran_a_tool(parsed)
                if parsed.get("error") or reading.failed:
                    return data
            unsent.extend(event.decode(errors="replace").encode())
            return None

        async for chunk in response.small_chunks:
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise OverflowError
            safe = 0  # How much of `unsent` may go to the waiters now.
            for event in splitter.feed(chunk):
                if error := take(event):
                    return self._failures.refused(response, error)
                # The ending waits for the checks, and a keep-alive alone must not prevent a retry.
                if not reading.closing and (transcript or sse.data_of(event)):
                    safe = len(unsent)
            if safe:
                part = bytes(unsent[:safe])
                transcript.add(part)
                del unsent[:safe]
                reception.emit(part, transcript)
            held = transcript.size + len(unsent) + len(splitter.rest)
            if room := memory.room_to_read(reception, held):
                await reception.pause(room)
            if memory.unwritten.congested:
                await reception.pause(memory.until_uncongested())
        if splitter.rest.strip():  # A last event that lacks its blank line.
            error = take(bytes(splitter.rest) + b"\n\n")
            if error:
                return self._failures.refused(response, error)
        if not reading.ended:
            raise Lost("the stream ended early")
        reception.ending = bytes(unsent)
        return _answered(plan, reading, Answer(v=1, form="text", content_type=STREAM), reception)


def _answered(plan: Plan, reading: Reading, answer: Answer, reception: Reception) -> Result:
    result = Result(kind="answered", answer=answer)
    answer.reusable = not reading.cut
    if not reading.tokens_out:
        # The provider reported no usage, so the cost must be estimated from the length.
        result.written = sum(len(text) for text in reading.texts.values())
        result.written += sum(len(arguments) for _, arguments in reading.calls.values())
    if plan.has_contract and not reading.cut:
        reception.unchecked = reading
    answer.tokens_in, answer.tokens_out = reading.tokens_in, reading.tokens_out
    return result
