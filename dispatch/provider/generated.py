"""Reading a generated answer from a 2xx response, whole or as a stream."""

from __future__ import annotations

import json
import re

import msgspec

from ...schemas.bodies import sse
from ...schemas.bodies.lenient import JSON_AS_TEXT, NOT_JSON, UNREADABLE, read_json
from ...schemas.bodies.transcript import Transcript
from ...schemas.dialects.generation import Reading
from ...schemas.dialects.values import error_in, obj
from ...schemas.errors import Fault
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.planning.plan import Plan
from ...schemas.planning.sharing import accepts_live_data
from ...schemas.settings.prices import Usage
from ...schemas.stored.answer import STREAM, Answer
from ..call import Result
from . import signals
from .failures import Failures, one_line
from .http import Lost, Response
from .reception import Reception

# Errors inside a 2xx response that are known to be the route's trouble, and not the request's.
# They are temporary, apart from a 401, whose body may quote part of the key.
_ROUTE_TROUBLE = re.compile(
    "401|408|429|5[0-9][0-9]|server_error|server_is_overloaded|overloaded_error|slow_down"
    "|rate_limit_error|flex_unavailable|resource_unavailable"
)
_FAILED_WITH_2XX = Fault(
    code="provider_error",
    message="The provider reported a failure with a 2xx status",
    retryable=False,
)
_skim = msgspec.json.Decoder(msgspec.Raw).decode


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
        endpoint, reading = plan.target.generation, Reading()
        try:
            value = read_json(body)
        except NOT_JSON:
            # No SDK can read this, so like a call that was cut off it is worth another try.
            if response.status == 200 and "json" in response.headers.get("content-type", ""):
                return self._failures.own("failed", "bad_answer", "answered with broken JSON")
            value, reading.failed = None, bool(body)
        data = obj(value)
        endpoint.read(reading, data, streamed=False)
        reception.tool_ran = endpoint.ran_a_tool(data)
        if reception.new_ids:
            reception.new_ids.see(data)
        reading.failed |= bool(data.get("error"))
        if reading.failed and _is_route_trouble(body):
            return self._failures.refused(response, body)
        # A 202 is a job that has only begun, and a whole answer is not the stream that was wanted.
        reading.cut |= response.status == 202 or plan.stream
        if reading.failed or not reading.texts:  # The model's own words are never changed.
            body = self._failures.without_key(body)
        if isinstance(value, dict | list) and not plan.stream and fits_in_a_reply(body):
            answer = Answer(v=1, form="json", http_status=response.status, body=one_line(body))
        else:
            answer = as_text(response, body)
        # As an error it frees its idempotency key, which a call that may have acted must not.
        if reading.failed and not (plan.stream or plan.changes_state or reception.tool_ran):
            answer.error = _FAILED_WITH_2XX
        return _answered(plan, reading, answer, reception)

    async def _read_stream(self, plan: Plan, response: Response, reception: Reception) -> Result:
        """Emit events as they come, but hold back those that would end the stream as a success."""
        endpoint = plan.target.generation
        reading, splitter = Reading(), sse.Splitter()
        transcript = reception.transcript = Transcript()
        unsent = bytearray()
        size = 0

        trouble: Result | None = None

        def take(event: bytes) -> Result | None:
            """Add an event, or give the result if it ends the attempt as a failure."""
            nonlocal trouble
            data, parsed = sse.data_of(event), obj(None)
            if data == b"[DONE]":
                reading.closing = True
            elif data:
                try:
                    parsed = obj(read_json(data))
                except NOT_JSON:
                    reading.unread = True
                endpoint.read(reading, parsed, streamed=True)
                reception.tool_ran |= endpoint.ran_a_tool(parsed)
                if reception.on_work and not parsed.get("error") and endpoint.shows_work(parsed):
                    reception.saw_work()
                if reception.new_ids:
                    reception.new_ids.see(parsed)
                sdks_raise = bool(parsed.get("error"))
                reading.failed |= sdks_raise
                if reading.failed and trouble is None and _is_route_trouble(data):
                    trouble = self._failures.refused(response, data)
                    # Once a stream has begun it cannot be retried, and its reader wants the event.
                    if sdks_raise or not transcript:
                        return trouble
            if reading.failed or (data and not parsed):  # Plain text may be an error too.
                event = self._failures.without_key(event)
            unsent.extend(event if event.isascii() else event.decode(errors="replace").encode())
            return None

        async for chunk in response.small_chunks:
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise OverflowError
            safe = 0  # How much of `unsent` may go to the waiters now.
            for event in splitter.feed(chunk):
                if failure := take(event):
                    return failure
                # The ending waits for the checks, and a keep-alive alone must not prevent a retry.
                has_begun = transcript or (sse.data_of(event) and not reception.may_be_declined)
                if reading.failed or (not reading.closing and has_begun):
                    safe = len(unsent)
            if safe:
                await reception.send_on(bytes(unsent[:safe]), transcript)
                del unsent[:safe]
            await reception.make_room(held=transcript.size + len(unsent) + len(splitter.rest))
        # The last event may lack its blank line.
        if splitter.rest.strip() and (failure := take(bytes(splitter.rest) + b"\n\n")):
            return failure
        if not (reading.ended or reading.failed):
            raise Lost("the stream ended early")
        reception.ending = bytes(unsent)
        result = _answered(plan, reading, Answer(v=1, form="text", content_type=STREAM), reception)
        if trouble and trouble.kind != "rejected":  # The quota must still pause or back off.
            result.kind, result.wait_s = trouble.kind, trouble.wait_s
        return result


def _is_route_trouble(body: bytes) -> bool:
    error = error_in(body)
    names = (str(error.get(field)) for field in ("code", "type"))
    return any(map(_ROUTE_TROUBLE.fullmatch, names)) or signals.status_of(error) == 429


def fits_in_a_reply(body: bytes) -> bool:
    """A reply holds its `body` as it is, and every reader of replies must be able to parse it."""
    try:
        _skim(body if body.isascii() else body.decode())
    except UNREADABLE:
        return False
    return True


def as_text(response: Response, body: bytes) -> Answer:
    """Any other body, as a reply's `text`. Its bytes change only if they are not UTF-8."""
    content_type = response.headers.get("content-type", "")
    if "json" in content_type:
        content_type = JSON_AS_TEXT
    elif not (content_type and content_type.isascii() and content_type.isprintable()):
        content_type = "text/plain"
    try:
        body.decode()
    except UnicodeDecodeError:
        try:
            body = json.dumps(read_json(body)).encode()
        except NOT_JSON:
            body = body.decode(errors="replace").encode()
    return Answer(
        v=1, form="text", http_status=response.status, body=body, content_type=content_type
    )


def _answered(plan: Plan, reading: Reading, answer: Answer, reception: Reception) -> Result:
    result, resolved = Result(kind="answered", answer=answer), plan.resolved
    understood = answer.reusable = reading.complete and not reading.unread
    if reading.live:
        rules = resolved.sharing
        answer.reusable &= "data_sources" in rules.read_only_tools or accepts_live_data(
            ["web_search"], options=resolved.options, sharing=rules, workload=resolved.workload
        )
    if not reading.tokens_out:
        # The provider reported no usage, so the cost must be estimated from the length.
        result.written = sum(len(text) for text in reading.texts.values())
        result.written += sum(len(arguments) for _, arguments in reading.calls.values())
    if plan.has_contract and understood:
        reception.unchecked = reading
    answer.tokens_in, answer.tokens_out = reading.tokens_in, reading.tokens_out
    result.usage = usage_in(reading)
    return result


def usage_in(reading: Reading) -> Usage:
    return Usage(
        tokens_in=reading.tokens_in,
        tokens_out=reading.tokens_out,
        cached=reading.tokens_cached,
        written=reading.tokens_written,
        written_1h=reading.tokens_written_1h,
        units=reading.images or 1,
        tier=reading.tier,
    )
