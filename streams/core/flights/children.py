"""Getting a ticket's answer from child requests: sending them, and joining up their replies.

A ticket is work that belongs to something other than a fingerprint: an idempotency key, a job, a
request with many inputs, or a webhook's entity. Its children are ordinary requests, so they are
shared and cached like any other, on whichever partitions they belong to.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from io import BytesIO
from typing import Protocol

from msgspec.structs import replace

from ....schemas.errors import Fault, Refusal, fault
from ....schemas.events import wire
from ....schemas.events.records import Record
from ....schemas.events.topics import partition_of
from ....schemas.events.wire import Parts, WireReply
from ....schemas.planning import embeddings
from ....schemas.planning.blame import naming_input
from ....schemas.planning.plan import Plan, Work
from ..state.journal import Held
from ..state.partition_state import PartitionState
from ..state.rows import HeldEntry

BROKEN = fault("stream_broken", "Part of the answer was lost on its way")
# Time to read the replies that are already in Kafka, so that few children are sent needlessly.
RESEND_AFTER_S = 2
_MAX_GATHERED_BYTES = 256 * 2**20
_REPLY_BYTES = 500
# A step takes a few milliseconds.
_INPUTS_PER_STEP, _STEPS_PER_TURN, _TURN_S = 100, 4, 0.0001

# Work that gives way between its steps, and may end in the ticket's result.
_Steps = Generator[None, None, WireReply | None]


class Parent(Protocol):
    """Whoever holds the tickets. Each method is given the key of the one that it concerns."""

    def retry_after_s(self, ticket: str, code: str) -> float | None:
        """How soon to send a child again that ended with this error. None: it is the result."""
        ...

    def deadline_of(self, ticket: str, now: float) -> float | None:
        """The deadline to send its children with. None if it no longer wants an answer."""
        ...

    def charge_ticket(self, ticket: str, size: int) -> None: ...

    def on_child_part(self, ticket: str, attempt: str, data: bytes) -> None: ...

    def on_child_result(self, ticket: str, result: WireReply, at: float, now: float) -> None:
        """`at` is when its last reply was written, which a crash does not change."""


class Children:
    """One ticket's. Their replies stay in the journal until `close`."""

    def __init__(
        self,
        state: PartitionState,
        parent: Parent,
        *,
        ticket: str,
        plan: Plan,
        id: str,
        offset: int,
        trace: str,
        of_source_event: bool = False,
        packed: bool = False,
    ) -> None:
        """`id` is the same after a crash, so that a child sent twice is one request.

        `packed`: the plan has one input, whose vector is wanted as bytes.
        """
        self._state, self._parent = state, parent
        self._ticket, self._plan, self._trace = ticket, plan, trace
        self.id, self.offset = id, offset
        self.fingerprint = plan.fingerprint  # The ticket's, when they were first sent.
        self.sent = False
        self.done = False  # Once set, nothing more is sent.
        # The joined vectors. They are kept out of the result, whose body would have to be copied.
        self.gathered = b""
        self._is_source_event, self._packed = of_source_event, packed
        # A source event is asked for whole, since its child can be a ticket in turn.
        self._count = plan.inputs if plan.work is Work.SPLIT and not self._is_source_event else 1
        self._caller = f"{wire.TICKET}{state.number}:{ticket}"
        self._deadline = 0.0  # The one that they were last sent with.
        self._resend_is_due = False
        self._replies: dict[int, WireReply] = {}
        self._parts: dict[int, Parts] = {}
        self._held: list[Held] = []

    @property
    def answered(self) -> bool:
        return len(self._replies) == self._count

    def reason_to_stop(self, sent_at: float) -> Fault | None:
        """Whether the tenant or key that they carry is stopped, for a ticket that was sent then."""
        return self._state.context.stops.reason(self._plan.resolved, caller="", sent_at=sent_at)

    # Sending

    def send(self, now: float, *, as_probes: bool = False) -> None:
        """Send those that have not answered, unless they already have the ticket's deadline."""
        deadline = self._parent.deadline_of(self._ticket, now)
        if deadline is not None and deadline > self._deadline:
            self._deadline, self.sent = deadline, True
            self._run(self._send_all(as_probes, now), at=now, now=now)

    def probe_later(self, now: float) -> None:
        """Kafka may have lost a child or its reply, and only the ticket would ever miss them.

        A probe is a copy that may join its original's flight or have its answer, but never begins
        a call. If it finds neither, it is told `lost`.
        """
        self._state.timers.add(now + RESEND_AFTER_S, Children._probe, self)

    def _probe(self, now: float) -> None:
        self._send_again(now, as_probes=True)

    def _resend_later(self, at: float) -> None:
        if not self._resend_is_due:  # Once for all the children that ask for it meanwhile.
            self._resend_is_due = True
            self._state.timers.add(at, Children._resend, self)

    def _resend(self, now: float) -> None:
        self._resend_is_due = False
        # A copy would be later than a cancel that was heard meanwhile, and so would run.
        is_stopped = self._parent.retry_after_s(self._ticket, "lost") is None
        self._send_again(now, as_probes=is_stopped)

    def _send_again(self, now: float, *, as_probes: bool) -> None:
        # Under other settings it would be another request, and could change state twice.
        is_safe = self.fingerprint == self._plan.fingerprint or not self._plan.changes_state
        if is_safe and not self.answered:
            self._deadline = 0
            self.send(now, as_probes=as_probes)

    def _send_all(self, as_probes: bool, now: float) -> _Steps:
        for index, plan in enumerate(self._plans(self._deadline - now)):
            if index not in self._replies:
                child_id = embeddings.input_id(self.id, index, self._count)
                options, trace = plan.resolved.raw, self._trace
                event = wire.write_event(child_id, self._caller, options, plan.body, trace)
                self._forward(plan.key(self._caller, child_id), event, now, as_probe=as_probes)
            if _ends_a_step(index):
                yield

    def cancel(self, now: float) -> None:
        """Withdraw those that have not answered."""
        if not self.sent or self.answered:
            return
        options = wire.cancel_options(self._plan.resolved.tenant)
        try:
            plans = list(self._plans(timeout_s=0))
        except Refusal:
            return
        for index, plan in enumerate(plans):
            if index not in self._replies:
                child_id = embeddings.input_id(self.id, index, self._count)
                event = wire.write_event(child_id, self._caller, options, b"null")
                self._forward(plan.key(self._caller, child_id), event, now)

    def _plans(self, timeout_s: float) -> Iterator[Plan]:
        context, plan, split = self._state.context, self._plan, self._count > 1
        shape = plan.shape
        if self._packed:  # It is wanted as float32 either way, and base64 needs no parsing.
            shape = plan.target.embedding.base64_shape or shape
        options = wire.change_options(
            plan.resolved.raw,
            idempotency_key=None,
            job=None,
            source=None,
            grouped=None,
            timeout_s=min(max(1, math.ceil(timeout_s)), context.settings.retention_s),
            **({"packed": shape} if split or self._packed else {}),
        )
        if self._is_source_event and not plan.resolved.ticket:
            # The worker rendered it, so its plan is already that of an ordinary request.
            return iter([replace(plan, resolved=context.planner.resolve_options(options))])
        bodies = embeddings.split(plan) if split else [plan.body]
        return (context.planner.plan(options, body) for body in bodies)

    def _forward(self, key: str, event: bytes, now: float, *, as_probe: bool = False) -> None:
        partition = partition_of(key, self._state.context.planner.policy.partitions)
        self._state.publisher.forward(partition, key, event, int(now * 1000), as_probe=as_probe)

    # Receiving

    def _index_of(self, reply: WireReply) -> int | None:
        """Which child a reply is from, if it is from one that has not answered."""
        parent, index, count = embeddings.read_input_id(reply.id)
        is_ours = (parent, count) == (self.id, self._count) and index < count
        return index if is_ours and index not in self._replies else None

    def on_reply(self, reply: WireReply, record: Record, now: float) -> None:
        if (index := self._index_of(reply)) is None:
            return
        parent, ticket = self._parent, self._ticket
        wait_s = parent.retry_after_s(ticket, reply.error.code) if reply.error else None
        if wait_s is not None:
            return self._resend_later(now + wait_s) if wait_s else self.send(now)

        self._hold(record)
        if (parts := self._parts.get(index)) is None:
            parts = self._parts[index] = Parts(compress=self._plan.stream)
        if reply.status == "part":
            if new := parts.add(reply):
                parent.on_child_part(ticket, reply.attempt or "", new)
            return
        whole = self._replies[index] = parts.whole(reply) or wire.failure(BROKEN)
        at = record.timestamp / 1000
        if whole.error:
            self.cancel(now)
            whole = naming_input(whole, index) if self._count > 1 else whole
        if whole.error or self._count == 1:
            parent.on_child_result(ticket, whole, at, now)
        elif self.answered:
            self._run(self._gather(), at=at, now=now)

    def _hold(self, record: Record) -> None:
        # A source event's result may wait a day for its receiver, so it is worth a copy.
        size = len(record.value or b"")
        if self._is_source_event:
            entry, size = HeldEntry.of(record), 2 * size
        else:
            entry, size = HeldEntry(record.offset, record.timestamp), _REPLY_BYTES + size
        self._held.append(held := Held(entry))
        self._state.journal.add(held)
        self._parent.charge_ticket(self._ticket, size)

    def _gather(self) -> _Steps:
        plan, replies = self._plan, [self._replies[index] for index in range(self._count)]
        # As text, a float takes about four times what it does in base64.
        size = sum(len(each.body) for each in replies) * (1 if plan.shape == "base64" else 4)
        if size > _MAX_GATHERED_BYTES:
            why = f"The vectors would be over {_MAX_GATHERED_BYTES >> 20} MiB. Send fewer inputs."
            raise Refusal("too_large", why)
        plans: list[Plan] = []
        for index, each in enumerate(self._plans(timeout_s=0)):
            plans.append(each)
            if _ends_a_step(index):
                yield
        if embeddings.mixes_settings([each.fingerprint for each in plans], replies):
            return wire.failure(embeddings.UNSETTLED)
        body = BytesIO()
        whole = yield from embeddings.gather_in_steps(plan, replies, body.write)
        self.gathered = body.getvalue()
        return whole

    def _run(self, steps: _Steps, *, at: float, now: float) -> None:
        """Do long work a little at a time, so that others are served in between."""
        try:
            for _ in range(_STEPS_PER_TURN):
                next(steps)
        except StopIteration as end:
            result = end.value
        except Refusal as refusal:
            result = wire.failure(refusal.fault)
        else:
            timers = self._state.timers
            return timers.add(now + _TURN_S, lambda own, now: own._run(steps, at=at, now=now), self)
        if result:
            self._parent.on_child_result(self._ticket, result, at, now)

    def close(self, *, urgent: bool = False) -> None:
        """`urgent`: the replies must leave the table at the very next checkpoint."""
        self.done = True
        for held in self._held:
            self._state.journal.finish(held, urgent)
        # A timer may hold this for a while yet.
        self._held, self._parts, self.gathered = [], {}, b""
        self._replies.clear()


def _ends_a_step(index: int) -> bool:
    return (index + 1) % _INPUTS_PER_STEP == 0
