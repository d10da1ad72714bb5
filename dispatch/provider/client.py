"""One attempt on one route: send it, and say how it ended."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable

import msgspec

from ...schemas.bodies import fingerprint, sse
from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.transcript import Transcript
from ...schemas.dialects import DIALECTS
from ...schemas.dialects.base import Reading, error_in, obj
from ...schemas.errors import Fault, fault
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.planning.plan import Plan
from ...schemas.settings.environment import secret
from ...schemas.settings.models import Route
from ...schemas.stored.answer import STREAM, Answer, failed
from ..batching import batches
from ..batching.vectors import VectorReader
from ..call import Kind, Result
from . import signals
from .http import Http, Lost, NotSent, Response
from .reception import Reception

_GET_TIMEOUT_S = 10
_MAX_ERROR_BYTES = 2**20
_MAX_BATCH_BYTES = 256 * 2**20
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Provider:
    """Makes single calls on one route. It never retries: a failed call is a `Result` too."""

    def __init__(self, name: str, route: Route, http: Http, via: str) -> None:
        self.name = name
        self.route = route
        self.dialect = DIALECTS[route.dialect]
        self._http = http
        self._widths = batches.Widths()
        self._forwarded = {name.lower() for name in route.forward_headers}
        self._key = route.api_key_env and secret(route.api_key_env, f"routes.{name}.api_key_env")
        self._headers = {"content-type": "application/json", "user-agent": "carpool", "via": via}
        if self._key:
            self._headers |= self.dialect.credentials(route, self._key)

    async def get(self, url: str) -> Json:
        """Raises OSError unless the provider answers with JSON."""
        try:
            async with (
                asyncio.timeout(_GET_TIMEOUT_S),
                self._http.open(
                    url, self._headers, body=None, connect_s=_GET_TIMEOUT_S, read_s=_GET_TIMEOUT_S
                ) as got,
            ):
                if got.status != 200:
                    raise OSError(f"HTTP {got.status}")
                return obj(msgspec.json.decode(await got.read(MAX_BODY_BYTES)))
        except (NotSent, Lost, OverflowError, *_UNREADABLE) as error:
            raise OSError(str(error)) from error

    async def generate(self, plan: Plan, model: str, trace: str, reception: Reception) -> Result:
        """Send one whole request.

        The caller must still check the answer against its contract, and fill in a stream's body
        from `reception`.
        """
        body = fingerprint.outgoing(plan.body, None if plan.target.model else model)

        async def read(response: Response) -> Result:
            if plan.stream and "json" not in response.headers.get("content-type", ""):
                return await self._read_stream(plan, response, reception)
            whole = await reception.read(response, MAX_BODY_BYTES)
            return self._read_whole(plan, response, whole, reception)

        return await self._post(
            plan, model=model, trace=trace, body=body, read=read, reception=reception
        )

    async def embed(self, plans: list[Plan], trace: str, reception: Reception) -> Result:
        """Send these inputs in one call. If it is answered, there is a vector for each."""
        plan = plans[0]
        endpoint = plan.target.embedding

        async def read(response: Response) -> Result:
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
                    return self._refused(response, bytes(reader.text))
                vectors = batches.answers(endpoint, plans, data, self._widths)
            except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
                why = "The provider's vectors do not match the inputs in number, order or width"
                return Result(kind="violated", answer=failed(fault("bad_answer", why)))
            total = Answer(v=1, form="none", tokens_in=sum(vector.tokens_in for vector in vectors))
            return Result(kind="answered", answer=total, vectors=vectors)

        body = batches.body(endpoint, plans, self.route)
        return await self._post(
            plan, model=plan.lane.model, trace=trace, body=body, read=read, reception=reception
        )

    async def _post(
        self,
        plan: Plan,
        *,
        model: str,
        trace: str,
        body: bytes,
        read: Callable[[Response], Awaitable[Result]],
        reception: Reception,
    ) -> Result:
        """Make the call within the route's time limits. `read` gets only a 2xx response."""
        route = self.route
        url = self.dialect.address(route, plan.target.path, model, plan.stream)
        headers = self._headers | {"traceparent": trace} if trace else self._headers
        if plan.resolved.options.headers:
            # They were checked against the request's own route, which this may stand in for.
            headers = {k: v for k, v in plan.headers.items() if k in self._forwarded} | headers
        try:
            async with (
                asyncio.timeout(route.total_timeout_s) as reception.time_limit,
                self._http.open(
                    url,
                    headers,
                    body,
                    connect_s=route.connect_timeout_s,
                    read_s=route.read_timeout_s,
                ) as response,
            ):
                if 200 <= response.status < 300:
                    reception.accepted = True
                    result = await read(response)
                else:
                    result = self._refused(response, await response.read(_MAX_ERROR_BYTES))
                result.status, result.headers = response.status, response.headers
                return result
        except NotSent as error:
            return self._failure("unsent", "provider_unavailable", f"cannot be reached ({error})")
        except (Lost, TimeoutError) as error:
            what = f"gave no whole answer ({str(error) or 'timeout'})"
            return self._failure("failed", "provider_unavailable", what)
        except OverflowError:
            kind = "failed" if plan.changes_state else "rejected"
            return self._failure(kind, "bad_answer", "sent an answer that is too large")

    def _failure(self, kind: Kind, code: str, what: str) -> Result:
        """A failure in Carpool's words. `what` completes "The route <name> ..."."""
        return Result(kind=kind, answer=failed(fault(code, f"The route {self.name} {what}")))

    def _refused(self, response: Response, body: bytes) -> Result:
        """The provider's own error, to be passed on without the route's key."""
        error = error_in(body)
        status = response.status if response.status >= 300 else signals.status_of(error)
        if signals.is_our_key(status, error):
            what = f"refused Carpool's call with HTTP {status}; check its key and permissions"
            return self._failure("rejected", "provider_auth", what)
        if status < 400:
            return self._failure("rejected", "bad_answer", "redirects elsewhere; check base_url")
        kind, wait_s = signals.classify(status, response.headers, error, time.time())
        if self._key and len(self._key) >= 8:  # A placeholder such as "x" is everywhere.
            body = body.replace(self._key.encode(), b"[redacted]")
        answer = _answer(body, status, response.headers.get("content-type", "text/plain"))
        why = f"The route {self.name} answered HTTP {status}"
        if status != response.status:
            why = f"The route {self.name} reported an error that stands for HTTP {status}"
        answer.error = Fault(
            code="provider_error",
            message=why,
            retryable=kind in ("throttled", "failed"),
            retry_after_s=wait_s,
        )
        return Result(kind=kind, answer=answer, wait_s=wait_s)

    def _read_whole(
        self, plan: Plan, response: Response, body: bytes, reception: Reception
    ) -> Result:
        endpoint = plan.target.generation
        try:
            data = obj(msgspec.json.decode(body))
        except _UNREADABLE:
            return self._failure("failed", "bad_answer", "answered with something other than JSON")
        reading = Reading()
        endpoint.read(reading, data, streamed=False)
        reception.tool_ran = endpoint.ran_a_tool(data)
        if data.get("error") or reading.failed:
            return self._refused(response, body)
        answer = Answer(v=1, form="json", http_status=response.status, body=_one_line(body))
        if response.status == 202:  # The provider has made a job of it; sending again pays again.
            return Result(kind="answered", answer=answer)
        if not reading.ended or plan.stream:
            return self._failure("failed", "bad_answer", "answered without a result")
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
                except _UNREADABLE:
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
                    return self._refused(response, error)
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
                return self._refused(response, error)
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


def _answer(body: bytes, status: int, content_type: str) -> Answer:
    """An error body as an answer: JSON if it is that, or else text."""
    try:
        if isinstance(msgspec.json.decode(body), dict | list):
            return Answer(v=1, form="json", http_status=status, body=_one_line(body))
    except _UNREADABLE:
        pass
    if "json" in content_type or not (content_type.isascii() and content_type.isprintable()):
        content_type = "text/plain"
    return Answer(
        v=1,
        form="text",
        http_status=status,
        body=body.decode(errors="replace").encode(),
        content_type=content_type,
    )


def _one_line(body: bytes) -> bytes:
    """A reply must be one line for tools such as kcat. In JSON, a line break is only layout."""
    return msgspec.json.format(body, indent=-1) if b"\n" in body else body.strip()
