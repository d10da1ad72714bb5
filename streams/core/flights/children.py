"""Flights that get their answer from child requests, not from a provider.

They are owned by an idempotency key, a job's name, or the identity of a many-input request.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING

from ....schemas.errors import Fault, Refusal, fault
from ....schemas.events import wire
from ....schemas.events.records import FORWARDED, Record
from ....schemas.events.topics import partition_of
from ....schemas.events.wire import TICKET, Parts, WireReply
from ....schemas.planning import embeddings
from ....schemas.planning.plan import Plan
from ....schemas.settings.models import DAY_S
from ....schemas.stored.answer import Answer, failed, from_reply
from ..state.journal import Held, HeldEntry
from .flight import Flight, Waiter
from .table import CANCELLED

if TYPE_CHECKING:
    from ..partition import Partition

BROKEN = fault("stream_broken", "Part of the answer was lost on its way")
_MAX_GATHERED_BYTES = 256 * 2**20
# Time to read the replies that are already in Kafka, so that few children are sent needlessly.
RESEND_AFTER_S = 2
# The FORWARDED header of a child that is sent again in case it was lost. It may join a flight or
# have its answer, but never begins one: the original may have been answered long before it is read.
PROBE = b"probe"
# A step takes a few milliseconds.
_INPUTS_PER_STEP, _STEPS_PER_TURN, _TURN_S = 100, 4, 0.0001

# Work that gives way between its steps, and may end in the ticket's answer.
Steps = Generator[None, None, Answer | None]


@dataclass(slots=True)
class Children:
    id: str
    count: int
    fingerprint: str  # The ticket's, when they were first sent.
    sent: bool = False
    missed: bool = False  # Some are known to be lost, and are about to be sent again.
    served: str = "called"
    deadline: float = 0
    replies: dict[int, WireReply] = field(default_factory=dict[int, WireReply])
    parts: dict[int, Parts] = field(default_factory=dict[int, Parts])
    held: list[Held] = field(default_factory=list[Held])

    def id_of(self, index: int) -> str:
        return embeddings.input_id(self.id, index, self.count)

    def index_of(self, child_id: str) -> int | None:
        parent, index, count = embeddings.read_input_id(child_id)
        return index if (parent, count) == (self.id, self.count) and index < count else None


class Tickets:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._world, self._post = partition, partition.world, partition.post

    def caller(self, key: str) -> str:
        return f"{TICKET}{self._partition.number}:{key}"

    def expect(self, flight: Flight, child_id: str, fingerprint: str) -> Children:
        """`child_id` is the same after a crash, so that children sent twice are one request."""
        count = max(1, flight.plan.inputs)
        flight.children = Children(id=child_id, count=count, fingerprint=fingerprint)
        return flight.children

    def start(self, flight: Flight, now: float) -> None:
        assert flight.children is not None
        if flight.children.sent:
            self.resend_soon(flight, now)
        else:
            self.launch(flight, now)

    def resend_soon(self, flight: Flight, now: float) -> None:
        """Kafka may have lost a child or its reply, and only the ticket would ever miss them."""
        self._partition.timers.add(now + RESEND_AFTER_S, partial(self._resend, True), flight)

    def _resend(self, probe: bool, flight: Flight, now: float) -> None:
        children, plan = flight.children, flight.plan
        assert children is not None
        children.missed &= probe
        # Under other settings it would be another request, and could change state twice.
        if flight.count and (children.fingerprint == plan.fingerprint or not plan.changes_state):
            children.deadline = 0
            self.launch(flight, now, probe)

    def launch(self, flight: Flight, now: float, probe: bool = False) -> None:
        """Send the unanswered children, unless they already have the latest waiter's deadline."""
        children = flight.children
        assert children is not None
        deadline = max(waiter.deadline for waiter in flight.waiters)
        if deadline <= children.deadline:
            return
        children.deadline, children.sent = deadline, True
        self._in_steps(flight, self._send_children(flight, children, probe, now), now)

    def _send_children(self, flight: Flight, children: Children, probe: bool, now: float) -> Steps:
        for index, plan in enumerate(self.plans(flight.plan, children.deadline, now)):
            if index not in children.replies:
                self.send(flight.key, children.id_of(index), plan, flight.trace, now, probe)
            if _ends_a_step(index):
                yield

    def _in_steps(self, flight: Flight, steps: Steps, now: float) -> None:
        """Do a ticket's long work a little at a time, so that others are served in between."""

        def go_on(flight: Flight, now: float) -> None:
            try:
                for _ in range(_STEPS_PER_TURN):
                    next(steps)
                self._partition.timers.add(now + _TURN_S, go_on, flight)
            except StopIteration as end:
                if answer := end.value:
                    self._partition.flights.finish(flight, answer, now)
            except Refusal as refusal:
                self._partition.flights.finish(flight, failed(refusal.fault), now)

        go_on(flight, now)

    def plans(self, parent: Plan, deadline: float, now: float) -> Iterator[Plan]:
        split = parent.inputs > 1 and not parent.resolved.options.source
        options = wire.change_options(
            parent.resolved.raw,
            **dict.fromkeys(("idempotency_key", "job", "source", "grouped")),
            timeout_s=min(max(1, math.ceil(deadline - now)), self._world.settings.retention_s),
            **({"packed": parent.shape} if split else {}),
        )
        bodies = embeddings.split(parent) if split else [parent.body]
        return (self._world.planner.plan(options, body) for body in bodies)

    def send(
        self, key: str, child_id: str, plan: Plan, trace: str, now: float, probe: bool = False
    ) -> None:
        caller = self.caller(key)
        event = wire.write_event(child_id, caller, plan.resolved.raw, plan.body, trace)
        self._forward(plan.key(caller, child_id), event, now, probe)

    def _forward(self, owner: str, event: bytes, now: float, probe: bool = False) -> None:
        world, at_ms = self._world, int(now * 1000)
        partition = partition_of(owner, world.planner.policy.partitions)
        if probe:
            headers = ((FORWARDED, PROBE),)
            world.send(world.topics.requests, partition, owner.encode(), event, at_ms, headers)
        else:
            self._post.forward(partition, owner, event, at_ms)

    def on_reply(self, flight: Flight, reply: WireReply, record: Record, now: float) -> None:
        children, flights = flight.children, self._partition.flights
        index = children.index_of(reply.id) if children else None
        if children is None or index is None or index in children.replies:
            return
        if reply.status == "expired" and not flight.plan.resolved.options.job:
            # A retry may have joined since. Waiters expire by their own timers.
            return self.launch(flight, now)
        # Only a former owner can have cancelled a child, and it did not live to end the ticket.
        if reply.error and reply.error.code in ("lost", "cancelled"):
            if not children.missed:
                children.missed, resend = True, partial(self._resend, False)
                self._partition.timers.add(now + RESEND_AFTER_S, resend, flight)
            return
        children.held.append(held := Held(HeldEntry(record.offset, record.timestamp)))
        self._partition.journal.add(held)
        flights.charge(flight, 500 + len(record.value or b""))
        if (parts := children.parts.get(index)) is None:
            parts = children.parts[index] = Parts(compress=flight.plan.stream)
        if reply.status == "part":
            if (new := parts.add(reply)) and flight.plan.stream:
                flights.on_part(flight, reply.attempt or "", new)
            return
        whole = children.replies[index] = parts.whole(reply) or wire.failure(BROKEN)
        if whole.error:
            self.cancel(flight, now)
        if whole.error or children.count == 1:
            children.served = whole.served or "called"
            flights.finish(flight, from_reply(whole), now)
        elif len(children.replies) == children.count:
            self._in_steps(flight, self._gather(flight.plan, children, now), now)

    def _gather(self, plan: Plan, children: Children, now: float) -> Steps:
        replies = [children.replies[index] for index in range(children.count)]
        # As text, a float takes about four times what it does in base64.
        size = sum(len(each.body) for each in replies) * (1 if plan.shape == "base64" else 4)
        if size > _MAX_GATHERED_BYTES:
            why = f"The vectors would be over {_MAX_GATHERED_BYTES >> 20} MiB. Send fewer inputs."
            return failed(fault("too_large", why))
        plans: list[Plan] = []
        for index, each in enumerate(self.plans(plan, now, now)):
            plans.append(each)
            if _ends_a_step(index):
                yield
        if embeddings.mixes_settings(plans, replies):
            return failed(embeddings.UNSETTLED)
        body = BytesIO()
        whole = yield from embeddings.gather_in_steps(plan, replies, body.write)
        children.served, answer = whole.served or "called", from_reply(whole)
        if not whole.error:
            answer.form, answer.body = "json", body.getvalue()
        return answer

    def cancel(self, flight: Flight, now: float) -> None:
        """Withdraw the children that have not answered."""
        children = flight.children
        if children is None or not children.sent or len(children.replies) == children.count:
            return
        caller = self.caller(flight.key)
        options = wire.write_options({"kind": "cancel", "tenant": flight.plan.resolved.tenant})
        try:
            plans = list(self.plans(flight.plan, now, now))
        except Refusal:
            return
        for index, plan in enumerate(plans):
            if index not in children.replies:
                child_id = children.id_of(index)
                event = wire.write_event(child_id, caller, options, b"null")
                self._forward(plan.key(caller, child_id), event, now)

    def close(self, flight: Flight) -> None:
        for held in flight.children.held if flight.children else ():
            self._partition.journal.finish(held)

    def end_unless_known(self, key: str, tenant: str, why: Fault, now: float) -> None:
        found = self._world.answers.find(key, kept=True)
        if not (found and now < found.answer.until) and key not in self._partition.flights.by_key:
            self.end(key, tenant, why, now)

    def end(self, key: str, tenant: str, why: Fault, now: float) -> None:
        """Keep the outcome of work that has no flight, for polls and retries."""
        answer = failed(why)
        answer.key, answer.tenant, answer.pinned = key, tenant, True
        answer.flight = next(self._world.ids)
        answer.at, answer.until = now, now + max(DAY_S, self._world.settings.job_timeout_s)
        self._post.store(answer, kept=True)

    def ask(self, asker: Waiter, now: float) -> None:
        """Answer a poll of a job, or cancel the job and then answer."""
        partition, resolved = self._partition, asker.resolved
        flights, cancel = partition.flights, resolved.options.kind == "cancel"
        flight = flights.by_key.get(resolved.ticket)
        if flight and cancel:
            self.cancel(flight, now)
            flights.finish(flight, failed(CANCELLED), now)
        entry = self._world.answers.find(resolved.ticket, kept=True)
        if entry and now < entry.answer.until and resolved.ticket not in flights.by_key:
            return flights.hit(entry, None, asker, now)
        # It may be among the requests that are parked, which are known only by their offsets.
        parked = any(
            not each.route and each.tenant in ("", resolved.tenant)
            for each in partition.backlog.lanes
        )
        if not flight and not parked:
            return flights.refuse(None, asker, fault("not_found", "There is no such job"), now)
        reply = WireReply(v=1, id="", caller="", status="pending", http_status=202)
        reply.fingerprint = flight.plan.fingerprint if flight else None
        if cancel:
            self.end(resolved.ticket, resolved.tenant, CANCELLED, now)
            reply = wire.failure(CANCELLED)
            partition.audit.unanswered(resolved.tenant, asker.outcome("cancelled"), CANCELLED, now)
        else:
            partition.audit.pending(resolved.tenant, asker.outcome("pending"), now)
        self._post.reply(resolved.tenant, asker.caller, asker.id, wire.encode_unaddressed(reply))


def _ends_a_step(index: int) -> bool:
    return (index + 1) % _INPUTS_PER_STEP == 0
