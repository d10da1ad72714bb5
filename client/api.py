"""The Python client, for asyncio."""

from __future__ import annotations

import os
import time
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing, contextmanager, suppress
from datetime import datetime
from typing import Any, Self, TypedDict, Unpack

import msgspec

from ..schemas.bodies import sse
from ..schemas.bodies.lenient import JSON_AS_TEXT, NOT_JSON, read_json
from ..schemas.dialects.embedding import unpack
from ..schemas.dialects.values import error_in, obj
from ..schemas.errors import Fault, Refusal, fault
from ..schemas.events import wire
from ..schemas.events.public import Method, Reply, Share, Tier
from ..schemas.events.wire import WireReply
from ..schemas.planning import embeddings, passing
from ..schemas.planning.plan import Plan
from ..schemas.settings.environment import SetupError
from ..schemas.settings.kafka import Kafka
from ..transport.connection import Connection
from .caller import Caller, new_id
from .encoding import as_json
from .errors import error_for

Body = Mapping[str, Any] | bytes | None


class RequestOptions(TypedDict, total=False):
    """As in a request event."""

    method: Method
    dialect: str
    content_type: str  # Of a body of bytes that is not JSON.
    timeout_s: float
    deadline: datetime
    priority: int
    share: Share
    tier: Tier
    cache_ttl_s: float
    refresh: bool
    workload: str
    schema_version: str
    retrieval_snapshot: str
    files: list[str]
    headers: dict[str, str]
    idempotency_key: str
    wait_for_route: bool
    traceparent: str


class AsyncClient:
    """Use it in `async with`. Any number of requests may be in flight at once.

    Every method raises a `CarpoolError` unless it has an answer. Cancelling one withdraws its
    request, and others who wait for the same answer are not affected.
    """

    def __init__(
        self,
        bootstrap_servers: str | None = None,
        *,
        tenant: str = "default",
        caller: str = "",
        **kafka: Any,
    ) -> None:
        """`kafka` takes the names in the `[kafka]` settings, such as `topic_prefix`."""
        servers = bootstrap_servers or os.environ.get("CARPOOL_KAFKA__BOOTSTRAP_SERVERS")
        self._tenant = tenant
        self._connection = Connection(Kafka(bootstrap_servers=servers, **kafka))
        self._name = caller
        self._open: Caller | None = None

    @property
    def _caller(self) -> Caller:
        if self._open is None:
            raise RuntimeError("The client is not open. Use it in `async with`.")
        return self._open

    async def __aenter__(self) -> Self:
        try:
            self._open = await Caller(self._connection, [self._tenant], self._name).__aenter__()
        except SetupError as error:
            raise error_for(fault("unavailable", str(error))) from error
        return self

    async def __aexit__(self, *_: object) -> None:
        caller, self._open = self._caller, None
        await caller.__aexit__()

    async def request(
        self, url: str, body: Body = None, **options: Unpack[RequestOptions]
    ) -> Reply:
        """Send any request. The provider's answer is the reply's `body`."""
        with _refusals():
            plan, trace = self._plan(url, body, dict(options))
            request_id = new_id()
            return self._checked(await self._caller.call(plan, request_id, trace), request_id)

    async def chat(self, body: Body, **options: Unpack[RequestOptions]) -> Reply:
        return await self.request("/v1/chat/completions", body, **options)

    async def embed(
        self,
        model: str,
        texts: list[str],
        dimensions: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[list[float]]:
        """A vector for each text, from whichever route serves the model."""
        with _refusals():
            dialect = self._caller.planner.dialect_for(self._tenant, model)
            # Each input is paid for once anyway, so a key adds nothing.
            unkeyed = {**options, "idempotency_key": None}
            url, body = dialect.embed(model, texts, dimensions)
            plan, trace = self._plan(url, body, unkeyed)
            if plan.inputs:  # A worker still asks for floats wherever base64 turns out not to work.
                compact = plan.target.embedding.in_base64(plan.body)
                plan = self._caller.planner.plan(plan.resolved.raw, compact)
            replies = await self._caller.call_inputs(plan, new_id(), trace)
        if not isinstance(replies, list):
            replies = [replies]
            self._checked(replies[0])
        vectors = embeddings.checked_vectors(plan, replies)
        if vectors is None:
            raise error_for(embeddings.MIXED)
        return [unpack(vector.packed) for vector in vectors]

    async def stream(
        self, url: str, body: Body, **options: Unpack[RequestOptions]
    ) -> AsyncGenerator[dict[str, Any]]:
        """The JSON events of a streaming request, as they come."""
        with _refusals():
            plan, trace = self._plan(url, body, dict(options))
            if not plan.stream:
                raise Refusal("invalid_request", "The request does not ask for a stream")
        splitter = sse.Splitter()
        async with aclosing(self._caller.stream(plan, new_id(), trace)) as runs:
            async for reply, chunk in runs:
                if reply.error:
                    self._checked(reply)
                for data in map(sse.data_of, splitter.feed(chunk)):
                    if data not in (b"", b"[DONE]"):
                        yield _event(data)

    async def submit(self, url: str, body: Body, **options: Unpack[RequestOptions]) -> str:
        """Start a job, and return its name once Kafka has it."""
        job = options.get("idempotency_key") or new_id()
        with _refusals():
            plan, trace = self._plan(url, body, {**options, "job": job})
            await self._caller.submit([(plan, new_id())], trace)
        return job

    async def poll(self, job: str) -> Reply | None:
        """The job's answer, or None while it has none."""
        reply = await self._ask_job("poll", job)
        return None if reply.status == "pending" else self._checked(reply)

    async def cancel(self, job: str) -> bool:
        """Whether the job is now cancelled. False if it had already ended."""
        reply = await self._ask_job("cancel", job)
        if reply.error and not reply.flight and reply.status != "cancelled":
            self._checked(reply)
        return reply.status == "cancelled"

    async def _ask_job(self, kind: str, job: str) -> WireReply:
        options = wire.job_options(kind=kind, tenant=self._tenant, job=job)
        with _refusals():
            return await self._caller.ask_job(options, new_id())

    def _plan(self, url: str, body: Body, options: dict[str, Any]) -> tuple[Plan, str]:
        trace = wire.valid_trace(options.pop("traceparent", ""))
        if deadline := options.pop("deadline", None):
            left_s = max(0, deadline.timestamp() - time.time())
            options["timeout_s"] = min(left_s, options.get("timeout_s", left_s))
        given = {name: value for name, value in options.items() if value is not None}
        own = {"v": 1, "tenant": self._tenant, "url": url, "grouped": True}
        raw = as_json(own | given, name="request")
        if isinstance(body, bytes):
            content = passing.pack(body) if "content_type" in given else body
        else:
            content = passing.NO_BODY if body is None else as_json(body, name="body")
        return self._caller.planner.plan(raw, content), trace

    def _checked(self, reply: WireReply, request_id: str = "") -> Reply:
        """The reply in its public form. Raises a `CarpoolError` if it is a failure."""
        own = msgspec.structs.replace(reply, id=request_id or reply.id, also=[])
        parsed = Reply.model_validate_json(wire.encode(own))
        if parsed.text and parsed.content_type == JSON_AS_TEXT:
            with suppress(*NOT_JSON):
                parsed.body = read_json(parsed.text.encode())
        if reply.error:
            raise error_for(reply.error, parsed)
        return parsed


def _event(data: bytes) -> dict[str, Any]:
    """One event of a stream. Raises a `CarpoolError` where the providers' SDKs raise."""
    try:
        event = read_json(data)
    except NOT_JSON:
        raise error_for(fault("bad_answer", "The stream has an event that is not JSON")) from None
    if obj(event).get("error"):
        why = f"The provider reported an error: {error_in(data).get('message')}"
        raise error_for(Fault(code="provider_error", message=why, retryable=False))
    return event


@contextmanager
def _refusals() -> Generator[None]:
    try:
        yield
    except Refusal as refusal:
        raise error_for(refusal.fault) from None
