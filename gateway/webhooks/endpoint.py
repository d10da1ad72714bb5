"""`POST /webhooks/<name>`: verify, render, and acknowledge once Kafka has every event."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from aiohttp import web
from msgspec.structs import replace

from ...client.caller import Caller
from ...schemas.errors import Fault, Refusal
from ...schemas.events import wire
from ...schemas.events.public import WEBHOOK
from ...schemas.planning.plan import Plan
from ...schemas.settings.models import Settings
from ...schemas.sources.rendering import MAX_EVENTS, MAX_RENDERED_BYTES
from ...schemas.sources.templates import as_json
from ...schemas.stored.audit import DeadLetter, Outcome
from ..calls import Incoming
from ..responses import json_response
from .hook import Event, Hook, Request

# Other senders wait this long while an array's events are rendered.
_TURN_S = 0.005
_MAX_RENDERING_S = 20


@dataclass(slots=True)
class _Delivery:
    """What became of a delivery's events."""

    requests: list[tuple[Plan, str]] = field(default_factory=list[tuple[Plan, str]])
    malformed: list[tuple[Event, Fault]] = field(default_factory=list[tuple[Event, Fault]])
    ignored: int = 0


class Webhooks:
    def __init__(self, settings: Settings, caller: Caller) -> None:
        """Raises SetupError if a secret is missing or a template is wrong."""
        self._caller = caller
        self._hooks = {name: Hook(name, hook) for name, hook in settings.webhooks.items()}

    async def receive(self, incoming: Incoming, name: str) -> web.Response:
        """`incoming` gets no identity, so that a refusal writes nothing, not even to audit."""
        hook = self._hooks.get(name.removesuffix("/"))
        if hook is None:
            raise Refusal("not_found", "There is no such webhook")
        headers = incoming.request.headers
        if answer := hook.sender.answer_challenge(headers):
            return web.Response(status=204, headers=answer)
        body = await incoming.hold.read(incoming.request)
        hook.sender.verify(
            headers,
            body,
            time.time(),
            url=str(incoming.request.url) if hook.sender.signs_url else "",
        )

        delivery = _Delivery()
        if body:  # An empty one is a ping.
            whole = hook.read(headers, body, reserve=incoming.hold.take)
            if answer := hook.sender.answer_challenge_in(whole.variables["payload"]):
                return json_response(answer)
            try:
                events = hook.split(whole)
            except Refusal as refusal:
                delivery.malformed.append((whole, refusal.fault))
            else:
                await self._render(hook, events, incoming, delivery)
        kept = bool(delivery.requests or delivery.malformed)
        if kept:
            await self._keep(hook, delivery, incoming)
        summary = {
            "accepted": len(delivery.requests),
            "ignored": delivery.ignored,
            "dead_lettered": [why.message for _, why in delivery.malformed],
        }
        return json_response(summary, status=202 if kept else 200)

    async def _render(
        self, hook: Hook, events: list[Event], incoming: Incoming, delivery: _Delivery
    ) -> None:
        """Sort the events into `delivery`. Raises Refusal if they take too much time or room."""
        if len(events) > MAX_EVENTS:
            raise Refusal("too_large", f"A delivery may hold {MAX_EVENTS:,} events")
        size = 0
        spent_s, turn_began = 0.0, time.thread_time()
        for event in events:
            try:
                request = hook.request(event)
                if request is None:
                    delivery.ignored += 1
                else:
                    delivery.requests.append((self._plan(request), request.id))
            except Refusal as refusal:
                delivery.malformed.append((event, refusal.fault))
                request = None
            if request:
                sent = len(delivery.requests[-1][0].body)
                incoming.hold.take(2 * sent)
                size += sent
                if size > MAX_RENDERED_BYTES:
                    why = f"The delivery's requests come to over {MAX_RENDERED_BYTES >> 20} MiB"
                    raise Refusal("too_large", why)
            turn_s = time.thread_time() - turn_began
            if turn_s > _TURN_S:
                spent_s += turn_s
                if spent_s > _MAX_RENDERING_S:
                    why = f"The delivery takes over {_MAX_RENDERING_S} s to render"
                    raise Refusal("too_large", why)
                await asyncio.sleep(0)
                turn_began = time.thread_time()

    def _plan(self, request: Request) -> Plan:
        """An event that waits for its burst is still planned alone, to find any fault in it."""
        planner = self._caller.planner
        plan = planner.plan(request.options, request.body)
        if not request.unrendered:
            return plan
        options, carried = request.unrendered
        return replace(plan, resolved=planner.resolve_options(options), body=carried)

    async def _keep(self, hook: Hook, delivery: _Delivery, incoming: Incoming) -> None:
        """Raises Refusal unless Kafka has it all. A sender that tries again is a redelivery."""
        caller = self._caller
        for event, why in () if caller.kafka_is_down else delivery.malformed:
            outcome = Outcome(caller=WEBHOOK + hook.name, id=event.name, result="error")
            payload = as_json(event.variables["payload"])
            letter = DeadLetter(
                v=1, kind="malformed", at=time.time(), reason=why, tenant=hook.tenant, event=payload
            )
            letter.waiters = [outcome]
            topic = caller.connection.topics.dead_letters
            caller.durable.send(topic, 0, hook.tenant.encode(), wire.encode(letter))
            if caller.repeats:
                caller.repeats.refused(hook.tenant, outcome, why)
        await caller.submit(delivery.requests, incoming.trace)
