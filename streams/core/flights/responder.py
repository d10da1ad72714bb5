"""Telling requests how they ended: their replies, audit records and dead letters."""

from __future__ import annotations

from ....schemas.bodies import fingerprint
from ....schemas.errors import CONFLICT, Fault, fault
from ....schemas.events import wire
from ....schemas.planning.plan import Ownership, Plan
from ....schemas.stored.answer import STREAM, Answer
from ....schemas.stored.audit import AuditRecord, DeadLetter, Outcome
from ....schemas.stored.cache import Cached
from ..state.partition_state import PartitionState
from .flight import Flight, State, Waiter

EXPIRED = fault("expired", "The deadline passed before there was an answer")
CANCELLED = fault("cancelled", "The request was cancelled")
# A flight's audit record lists no more of those who left it.
_MAX_LEFT = 1000


class Responder:
    def __init__(self, state: PartitionState) -> None:
        self._number, self._store = state.number, state.context.store
        self._publisher, self._audit = state.publisher, state.audit
        self._position, self._checks = state.position, state.context.checks
        self._state = state

    # Requests that have no flight

    def answer_from_store(self, key: str, plan: Plan, waiter: Waiter, now: float) -> bool:
        """Reply from finished work, if there is any that this request may have."""
        if plan.column or (entry := self._store.find_answer(key, kept=plan.kept)) is None:
            return False
        answer = entry.answer
        if not self.was_in_time(waiter, answer) and not self._may_reuse(plan, answer, now):
            return False
        if plan.resolved.ticket and answer.fingerprint not in ("", plan.fingerprint):
            self.refuse(plan, waiter, CONFLICT, now)
        else:
            self.hit(entry, plan, waiter, now)
        return True

    def _may_reuse(self, plan: Plan, answer: Answer, now: float) -> bool:
        """Whether a request that came after this answer was given may have it."""
        options = plan.resolved.options
        if plan.ownership is Ownership.SHARED:
            is_fresh = not options.refresh and answer.fresh(now, plan.ttl_s)
            return is_fresh and now < self._reusable_until(plan, answer)
        # It is the same request again, or has the same idempotency key.
        try_again = answer.error and (options.redrive or answer.error.code == "lost")
        return now < answer.until and not try_again

    def _reusable_until(self, plan: Plan | None, answer: Answer) -> float:
        """After that, a vector's model must be checked before it is served again."""
        if plan is None or answer.form != "vector" or not answer.until:
            return answer.until
        return min(answer.until, self._checks.of(plan).trusted_until(answer, plan))

    def was_in_time(self, asker: Waiter | Flight, answer: Answer) -> bool:
        """Whether it was asked before this answer was given, so that it would have joined.

        The time must say so too, since a log that has lost its end uses those offsets again.
        """
        return (
            asker.offset < answer.joinable_before
            and answer.partition == self._number
            and asker.sent_at <= answer.at
        )

    def hit(self, entry: Cached, plan: Plan | None, waiter: Waiter, now: float) -> None:
        """Give a stored answer. A job's poll has no plan."""
        answer, served = entry.answer, "cached"
        if plan and self.was_in_time(waiter, answer):
            served = "called" if waiter.offset == answer.first else "joined"
        until = self._reusable_until(plan, answer)
        if (encoded := entry.forms.get(form := (served, waiter.shape, until))) is None:
            encoded = _encode(answer, plan, served=served, shape=waiter.shape, until=until)
            self._store.cache.remember(entry, form, encoded)
        tenant, transient = waiter.resolved.tenant, waiter.transient
        self._publisher.reply(tenant, waiter.caller, waiter.id, encoded, transient=transient)
        outcome = waiter.outcome(served if plan else "polled")
        self._audit.hit(answer, outcome, now, waiter.resolved.options.url)

    def refuse(
        self, plan: Plan | None, waiter: Waiter, why: Fault, now: float, *, flight: str = ""
    ) -> Outcome:
        tenant, outcome = waiter.resolved.tenant, waiter.outcome(why.status)
        encoded = wire.encode_unaddressed(wire.failure(why, plan.fingerprint if plan else None))
        self._publisher.reply(tenant, waiter.caller, waiter.id, encoded)
        self._audit.unanswered(tenant, outcome, why, now, plan, flight)
        return outcome

    # Waiters

    def stamp(self, flight: Flight, answer: Answer, now: float) -> None:
        """Say whose answer it is, and which requests were in time for it."""
        plan = flight.plan
        answer.key, answer.flight, answer.fingerprint = flight.key, flight.id, plan.fingerprint
        answer.tenant, answer.at = plan.resolved.tenant, now
        answer.first, answer.joinable_before = flight.offset, self._position.next_offset
        answer.pinned = plan.changes_state or bool(plan.resolved.ticket)

    def expiry_of(self, flight: Flight, now: float) -> Fault:
        """For one whose deadline passes while it waits in this flight."""
        if flight.state is State.LEASED:
            awaited = "a worker that is leaving to finish its call"
        elif flight.kept and not self._state.warm:
            awaited = "its worker to load the stored answers"
        else:
            call = next(iter(flight.column.calls), None) if flight.column else flight.call
            own = call if call and call.active else None
            awaited = self._state.context.waits_for(flight.plan.lane, own, now)
        return expired_waiting_for(awaited)

    def turn_away(self, flight: Flight, waiter: Waiter, why: Fault, now: float) -> None:
        outcome = self.refuse(flight.plan, waiter, why, now, flight=flight.id)
        if len(flight.left) < _MAX_LEFT:
            flight.left.append(outcome)

    def send_part(self, flight: Flight, data: bytes) -> None:
        """Send every waiter the bytes that have just been added to the flight's stream."""
        assert flight.stream is not None
        if at := len(flight.stream.text) - len(data):
            encoded = _encode_part(flight, data, at=at)
            return self._publisher.reply_all([*flight.waiters], encoded, stream=flight.key)
        for served in ("called", "joined"):
            waiters = [each for each in flight.waiters if _served(flight, each) == served]
            encoded = _encode_part(flight, data, at=0, served=served)
            self._publisher.reply_all(waiters, encoded, stream=flight.key)

    def send_missed(self, flight: Flight, waiter: Waiter) -> None:
        """Send one that joins late the stream so far."""
        if flight.stream and flight.stream.text:
            encoded = _encode_part(flight, flight.stream.text.read(), at=0, served="joined")
            self._publisher.reply_all([waiter], encoded, stream=flight.key)

    def answer_waiters(self, flight: Flight, answer: Answer, first_served: str, now: float) -> None:
        """Give the answer to everyone whose deadline has not passed."""
        groups: dict[tuple[str, str], list[Waiter]] = {}
        outcomes: list[Outcome] = []
        for waiter in flight.waiters:
            if waiter.deadline <= now:
                self.turn_away(flight, waiter, EXPIRED, now)
            else:
                served = first_served if waiter.offset == flight.offset else "joined"
                groups.setdefault((served, waiter.shape), []).append(waiter)
                outcomes.append(waiter.outcome(served))
        stream, sent = flight.stream, 0
        if stream and stream.attempt == answer.attempt and not answer.error:
            sent = len(stream.text)
        until = self._reusable_until(flight.plan, answer)
        for (served, shape), waiters in groups.items():
            encoded = _encode(
                answer, flight.plan, served=served, shape=shape, until=until, sent=sent
            )
            self._publisher.reply_all(waiters, encoded, stream=flight.key if stream else "")
        self.audit_ending(flight, answer, outcomes, now)
        if answer.error and answer.error.code != "cancelled":
            self.dead_letter(flight, answer.error, outcomes or flight.left, now)

    def answer_waiters_from(self, flight: Flight, entry: Cached, now: float) -> None:
        """With the answer that a former owner stored, and audited."""
        for waiter in flight.waiters:
            if waiter.deadline <= now:
                self.turn_away(flight, waiter, EXPIRED, now)
            else:
                self.hit(entry, flight.plan, waiter, now)

    def audit_ending(
        self, flight: Flight, answer: Answer | None, outcomes: list[Outcome], now: float
    ) -> None:
        """A flight has ended, with an answer or because nobody wanted one any more."""
        self._audit.records.append(self.ending_of(flight, answer, outcomes, now))

    def ending_of(
        self, flight: Flight, answer: Answer | None, outcomes: list[Outcome], now: float
    ) -> AuditRecord:
        plan = flight.plan
        record = AuditRecord(
            v=1,
            kind="ticket" if plan.is_ticket else "flight",
            at=now,
            tenant=plan.resolved.tenant,
            requests=outcomes,
            partition=self._number,
            fingerprint=plan.fingerprint,
            fingerprint_version=fingerprint.VERSION,
            flight=flight.id,
            url=plan.resolved.options.url,
            model=plan.lane.model,
            route=plan.lane.route,
            unshared=plan.unshared,
            action="abandoned",
            took_s=now - flight.began,
            token_estimate=plan.tokens,
            joined=flight.joined,
            fan_out=len(outcomes),
            left=flight.left,
            child_id=flight.children.id if flight.children else "",
        )
        if call := flight.call:
            record.usd, record.validation = call.usd, call.validation
            record.attempts, record.retries = call.attempts, max(0, len(call.attempts) - 1)
        if answer:
            record.describe(answer)
            cached = answer.until and not plan.unshared
            record.action = "failed" if answer.error else "cached" if cached else "answered"
        return record

    def dead_letter(self, flight: Flight, why: Fault, outcomes: list[Outcome], now: float) -> None:
        # A ticket writes its own, for the request that its caller made.
        callers = [each for each in outcomes if not each.caller.startswith(wire.TICKET)]
        if not callers:
            return
        plan, first = flight.plan, callers[0]
        letter = DeadLetter(
            v=1,
            kind="failed",
            at=now,
            reason=why,
            tenant=plan.resolved.tenant,
            event=wire.write_event(first.id, first.caller, plan.resolved.raw, plan.body).decode(),
            flight=flight.id,
            waiters=callers,
            attempts=flight.call.attempts if flight.call else [],
            offset=flight.offset,
        )
        self._publisher.dead_letter(letter)


def expired_waiting_for(awaited: str) -> Fault:
    return fault("expired", f"{EXPIRED.message}. It waited for {awaited}")


def _served(flight: Flight, waiter: Waiter) -> str:
    return "called" if waiter.offset == flight.offset else "joined"


def _encode(
    answer: Answer, plan: Plan | None, *, served: str, shape: str, until: float, sent: int = 0
) -> list[bytes]:
    reply = answer.reply(served, shape, plan and plan.target.endpoint, sent)
    reply.reusable_until = until or None
    if plan and answer.key != plan.fingerprint:
        reply.unshared, reply.reusable_until = plan.unshared or None, None
    return wire.encode_unaddressed(reply)


def _encode_part(flight: Flight, data: bytes, *, at: int, served: str | None = None) -> list[bytes]:
    assert flight.stream is not None
    reply = wire.WireReply(
        v=1,
        id="",
        caller="",
        status="part",
        attempt=flight.stream.attempt,
        at=at,
        text=data.decode(),
    )
    if not at:  # A gateway makes its response's headers from the first part.
        reply.content_type, reply.flight, reply.served = STREAM, flight.id, served
        reply.unshared, reply.fingerprint = flight.plan.unshared or None, flight.plan.fingerprint
        if call := flight.call:
            reply.route = call.route or None
            reply.provider_request_id = call.provider_request_id or None
    return wire.encode_unaddressed(reply)
