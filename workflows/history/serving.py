"""Serving a recording. It is the real gateway, with a caller that has no Kafka and no provider."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import NamedTuple, Self

from aiohttp import web

from ...client.caller import Caller
from ...client.repeats import Repeats
from ...gateway.app import Gateway
from ...gateway.server import Server, tls_context
from ...schemas.errors import Refusal
from ...schemas.events.wire import WireReply
from ...schemas.planning import embeddings
from ...schemas.planning.plan import PACKED, Plan
from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.settings.tenants import Tenant
from ...schemas.stored.answer import Answer
from ...schemas.stored.audit import AuditRecord
from ...transport.connection import Connection
from .archive import Archive, Entry, without_ticket
from .nearest import nearest


class Playback:
    """Equivalent requests get their recorded answers in the order in which they got them."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._planner = archive, planner_for(archive.policy)
        self._turns: dict[tuple[str, str], deque[Entry]] = {}
        self._asked: dict[str, Entry] = {}  # The first for each fingerprint.
        self.tenants: set[str] = set()
        self.size = 0
        for entry in archive.entries():
            prompt, answer = archive.prompt(entry), archive.answer(entry)
            # Carpool's own errors, such as a missed deadline, are not answers to the prompt.
            if not (entry.was_asked and prompt and answer):
                continue
            with suppress(Refusal):
                plan = without_ticket(
                    self._planner, self._planner.plan(prompt.options, prompt.body)
                )
                # A retry under an idempotency key was not a draw of its own.
                if not plan.unshared or archive.first_time("draw", answer.flight):
                    self._add(plan, entry, answer)

    def _add(self, plan: Plan, entry: Entry, answer: Answer) -> None:
        # A vector can take any shape, but a ticket stored its answer already rendered.
        rendered = answer.form != "vector" and not answer.error
        shape = entry.outcome.shape.removeprefix(PACKED) if rendered else ""
        self._turns.setdefault((plan.fingerprint, shape), deque()).append(entry)
        self._asked.setdefault(plan.fingerprint, entry)
        self.tenants.add(entry.record.tenant)
        self.size += 1

    def reply_to(self, asked: Plan) -> WireReply:
        """Raises Refusal on a miss."""
        plan = without_ticket(self._planner, asked)
        if answer := self._take(plan, plan.shape) or self._take(plan, ""):
            return answer.reply("cached", plan.shape, plan.target.endpoint)
        if plan.inputs > 1:
            replies = list(map(self.reply_to, embeddings.input_plans(self._planner, plan)))
            return embeddings.gather(plan, replies)
        name = f"({plan.lane.model}, {plan.fingerprint[:12]})"
        if (plan.fingerprint, "") in self._turns:
            why = "Every recorded answer to this request has been given, and it may not be shared"
            raise Refusal("not_found", f"{why} {name}")
        near = nearest(self._archive, self._planner, plan, self._asked.values())
        why = f"The recording has no answer to this request {name}"
        raise Refusal("not_found", f"{why}. {near}" if near else why)

    def _take(self, plan: Plan, shape: str) -> Answer | None:
        turns = self._turns.get((plan.fingerprint, shape))
        if not turns:
            return None
        # The last answer stands, unless each request is owed a draw of its own.
        entry = turns.popleft() if plan.unshared or len(turns) > 1 else turns[0]
        return self._archive.answer(entry)


class PlaybackCaller(Caller):
    """Stands in for the gateway's Kafka caller, and answers from a recording."""

    def __init__(
        self,
        archive: Archive,
        playback: Playback,
        connection: Connection,
        tenants: Iterable[str],
        name: str,
        repeats: Repeats,
    ) -> None:
        super().__init__(connection, tenants, name, repeats)
        self._playback = playback
        self._promised: dict[str, tuple[str, WireReply]] = {}  # By ticket, with the fingerprint.
        self.control.cluster.policy, self.control.cluster.heard_at = archive.policy, inf

    async def __aenter__(self) -> Self:
        return self

    async def call(self, plan: Plan, request_id: str, trace: str = "") -> WireReply:
        ticket = plan.resolved.ticket
        if not ticket:
            return self._playback.reply_to(plan)
        if ticket not in self._promised:
            self._promised[ticket] = plan.fingerprint, self._playback.reply_to(plan)
        fingerprint, reply = self._promised[ticket]
        if fingerprint != plan.fingerprint:
            raise Refusal("idempotency_conflict", "This key was already used for another request")
        return reply

    async def stream(
        self, plan: Plan, request_id: str, trace: str = ""
    ) -> AsyncGenerator[tuple[WireReply, bytes]]:
        reply = await self.call(plan, request_id)
        yield reply, reply.content

    async def submit(self, requests: Iterable[tuple[Plan, str]], trace: str = "") -> None:
        for plan, request_id in requests:
            await self.call(plan, request_id)

    async def ask_job(self, options: bytes, request_id: str) -> WireReply:
        if promised := self._promised.get(self.planner.resolve_options(options).ticket):
            return promised[1]
        raise Refusal("not_found", "There is no such job")


class Served(NamedTuple):
    url: str
    answers: int


@asynccontextmanager
async def serving_recording(
    archive: Archive, *, settings: Settings, host: str, port: int, on_miss: Callable[[str], None]
) -> AsyncGenerator[Served]:
    """Answer over HTTP until the exit. `on_miss` gets the reason for each request refused."""
    playback = Playback(archive)

    def observe(record: AuditRecord) -> None:
        for _ in record.requests:
            on_miss(record.error.message if record.error else "")

    settings = settings.model_copy(
        update={"tenants": _tenants(settings, playback), "webhooks": {}, "pipelines": {}}
    )
    gateway = Gateway(
        settings=settings,
        connection=Connection(settings.kafka),
        observe=observe,
        new_caller=partial(PlaybackCaller, archive, playback),
    )
    gateway.access.check_host(host)

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/" or request.path.startswith("/dashboard/"):
            return web.Response(status=404, text="A recording has no dashboard.\n")
        try:
            return await gateway.handle(request)
        finally:
            assert gateway.caller.repeats
            gateway.caller.repeats.take_audit()

    server = Server(handler=handle, started=True)
    async with server.listening(host, port, tls_context(settings.gateway), settings.grace_s):
        yield Served(url=server.url, answers=playback.size)


def _tenants(settings: Settings, playback: Playback) -> dict[str, Tenant]:
    """With no keys to tell tenants apart, only one tenant's answers may be served."""
    if not playback.size:
        raise SetupError("The recording has no answer to serve, or none that the filters allow")
    if any(tenant.key_sources for tenant in settings.tenants.values()):
        return settings.tenants
    if len(playback.tenants) > 1:
        names = ", ".join(sorted(playback.tenants))
        raise SetupError(f"Choose one of the recording's tenants with --tenant: {names}")
    return {name: Tenant() for name in playback.tenants}
