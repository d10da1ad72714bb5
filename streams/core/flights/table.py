"""The flights of one partition: who waits for what, until when, and what they are told."""

from __future__ import annotations

from collections import OrderedDict
from math import inf
from typing import TYPE_CHECKING

from ....schemas.bodies.transcript import Transcript
from ....schemas.errors import Fault, fault
from ....schemas.events import wire
from ....schemas.events.wire import TICKET
from ....schemas.planning.plan import Lane, Plan
from ....schemas.settings.models import DAY_S
from ....schemas.stored.answer import STREAM, Answer, failed
from ....schemas.stored.audit import Attempt, DeadLetter, Outcome
from ....schemas.stored.cache import MIN_STAY_S, Cached
from ..state.answers import IndexLost
from .flight import KEEPER, Flight, Waiter, name_of

if TYPE_CHECKING:
    from ..partition import Partition

EXPIRED = fault("expired", "The deadline passed before there was an answer")
CANCELLED = fault("cancelled", "The request was cancelled")
_SHED = fault("shed", "Too many requests wait for this answer", retry_after_s=1)
UNKNOWN = fault("outcome_unknown", "A worker stopped during this call, which may have run")
_NEVER_RAN = ("provider_unavailable", "provider_auth", "shed", "unavailable")

# An SDK that has timed out is about to ask again.
_LINGER_S = 30
_WAITER_BYTES = 700
_FLIGHT_BYTES = 2500
_VECTOR_BYTES = 4000  # Set aside for each input that a ticket will gather.
_MAX_LEFT = 1000
_MAX_EARLY_CANCELS = 1000


def lane_of(plan: Plan) -> Lane:
    return plan.lane._replace(route="") if plan.is_ticket else plan.lane


class Flights:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._world = partition, partition.world
        self._post, self._audit = partition.post, partition.audit
        self._journal, self._timers = partition.journal, partition.timers
        self.by_key: dict[str, Flight] = {}
        self.waiting: dict[tuple[str, str, str], Waiter] = {}
        # A cancel can overtake a request that is being forwarded or is parked.
        self.early_cancels: OrderedDict[tuple[str, str, str], int] = OrderedDict()

    # Arriving

    def answer_at_once(self, key: str, plan: Plan, waiter: Waiter, now: float) -> bool:
        """Reply from finished work, if there is any that this request may have."""
        if (entry := self._world.answers.find(key, plan.kept)) is None:
            return False
        answer = entry.answer
        if not self.was_in_time(waiter, answer):
            if key != plan.fingerprint:  # The same request again, or the same idempotency key.
                again = answer.error and (
                    plan.resolved.options.redrive or answer.error.code == "lost"
                )
                if now >= answer.until or again:
                    return False
            elif plan.resolved.options.refresh or not answer.fresh(now, plan.ttl_s):
                return False
        if plan.resolved.ticket and answer.fingerprint not in ("", plan.fingerprint):
            self.conflict(plan, waiter, now)
        else:
            self.hit(entry, plan, waiter, now)
        return True

    def was_in_time(self, asker: Waiter | Flight, answer: Answer) -> bool:
        """Whether it was asked before this answer was given.

        The time must say so too, since a log that has lost its end uses those offsets again.
        """
        here = answer.partition == self._partition.number
        return here and asker.offset < answer.through and asker.sent_at <= answer.at

    def hit(self, entry: Cached, plan: Plan | None, waiter: Waiter, now: float) -> None:
        answer, served = entry.answer, "cached"
        if plan and self.was_in_time(waiter, answer):
            served = "called" if waiter.offset == answer.first else "joined"
        if (tails := entry.forms.get(form := (served, waiter.shape))) is None:
            tails = _tails(answer, plan, served, waiter.shape)
            self._world.answers.cache.remember(entry, form, tails)
        self._post.reply(waiter.resolved.tenant, waiter.caller, waiter.id, tails)
        outcome = waiter.outcome(served if plan else "polled")
        self._audit.hit(answer, outcome, now, waiter.resolved.options.url)

    def conflict(self, plan: Plan, waiter: Waiter, now: float) -> None:
        why = fault("idempotency_conflict", "This key was already used for another request")
        self.refuse(plan, waiter, why, now)

    def refuse(self, plan: Plan | None, waiter: Waiter, why: Fault, now: float) -> None:
        tenant = waiter.resolved.tenant
        reply = wire.failure(why, plan.fingerprint if plan else None)
        self._post.reply(tenant, waiter.caller, waiter.id, wire.encode_unaddressed(reply))
        self._audit.unanswered(tenant, waiter.outcome(why.status), why, now, plan)

    def arrive(self, key: str, plan: Plan, waiter: Waiter, now: float) -> None:
        """Join the key's flight, or begin one."""
        if flight := self.by_key.get(key):
            if flight.plan.fingerprint != plan.fingerprint and plan.resolved.ticket:
                return self.conflict(plan, waiter, now)
            return self.join(flight, plan, waiter, now)
        flight = self.create(key, next(self._world.ids), plan, waiter.offset, now)
        flight.trace, flight.sent_at = waiter.trace, waiter.sent_at
        flight.acting = plan.changes_state and self._partition.may_have_been_handled(waiter)
        if plan.is_ticket:
            self._partition.tickets.expect(flight, name_of(waiter, plan), plan.fingerprint)
        self.join(flight, plan, waiter, now)
        if plan.resolved.ticket:
            # Its work goes on if the caller hangs up, so that a retry finds the answer.
            spare_s = 0 if plan.resolved.options.job else self._world.settings.timeout_s
            deadline = max(waiter.deadline + 0.001, now + spare_s)
            self.join(
                flight,
                plan,
                Waiter(
                    offset=waiter.offset,
                    caller=KEEPER,
                    id=key,
                    deadline=deadline,
                    resolved=plan.resolved,
                ),
                now,
            )
        window_ms = plan.resolved.sharing.window_ms
        if window_ms and key == plan.fingerprint:
            self._timers.add(now + window_ms / 1000, self.launch, flight)
        else:
            self.launch(flight, now)

    def create(self, key: str, id: str, plan: Plan, first: int, began: float) -> Flight:
        flight = self.by_key[key] = Flight(
            id=id,
            plan=plan,
            priority=plan.resolved.priority,
            home=self,
            key=key,
            lane=lane_of(plan),
            first=first,
            began=began,
        )
        vectors = _VECTOR_BYTES * plan.inputs if plan.inputs > 1 else 0
        self.charge(flight, _FLIGHT_BYTES + 2 * len(plan.body) + len(plan.input_json) + vectors)
        return flight

    def charge(self, flight: Flight, size: int) -> None:
        flight.size += size
        self._world.memory.charge(flight.lane, size)

    def join(self, flight: Flight, plan: Plan, waiter: Waiter, now: float) -> None:
        priority = waiter.resolved.priority
        twin = self.waiting.get(identity := waiter.identity)
        if twin and twin.flight is flight and twin.shape == waiter.shape:
            if twin.deadline >= waiter.deadline:
                return  # Written or read twice.
            waiter.offset = twin.offset
            flight.joined -= 1
            self._remove(flight, twin)
        elif flight.count >= waiter.resolved.sharing.max_waiters and waiter.caller != KEEPER:
            lowest = min(flight.ranks)
            last = next(reversed(flight.ranks[lowest]))
            if priority <= lowest or last.caller == KEEPER:
                return self._turn_away(flight, waiter, _SHED, now)
            self._remove(flight, last)
            self._turn_away(flight, last, _SHED, now)

        waiter.flight = flight
        self.waiting[identity] = waiter
        flight.ranks.setdefault(priority, {})[waiter] = None
        flight.count += 1
        flight.joined += waiter.caller != KEEPER
        flight.ttl_s = max(flight.ttl_s, plan.ttl_s)
        flight.kept |= plan.kept
        flight.refresh |= plan.resolved.options.refresh
        self.charge(flight, _WAITER_BYTES)
        self._journal.add(waiter)
        self._timers.add(waiter.deadline, self._expire, waiter)
        if flight.text:
            missed = _part(flight, 0, flight.text.read(), "joined")
            self._post.reply_all([waiter], missed, stream=flight.key)

        # The dispatcher must hear of a flight that is wanted again, or is now more pressing.
        changed = (
            not flight.wanted or priority > flight.priority or waiter.deadline < flight.soonest
        )
        flight.wanted = True
        flight.priority = max(flight.priority, priority)
        flight.soonest = min(flight.soonest, waiter.deadline)
        if changed and flight.launched and not flight.children:
            self._world.calls.submit(flight, first=not flight.active)

    def launch(self, flight: Flight, now: float) -> None:
        """Start its work, unless that is done already, or a former owner is still at it."""
        partition = self._partition
        if flight.launched or not partition.owned or (flight.kept and not partition.warm):
            return
        try:
            entry = self._world.answers.find(flight.key, flight.kept)
        except IndexLost:
            return  # It is launched when the partition is warm again.
        if entry and (entry.answer.flight == flight.id or self.was_in_time(flight, entry.answer)):
            self.adopt(flight, entry, now)
        elif flight.lease_until > now:
            self._timers.add(flight.lease_until, self.launch, flight)
        elif flight.acting:
            self.finish(flight, failed(UNKNOWN), now)
        else:
            flight.launched, flight.lease_until = True, 0
            if not flight.plan.is_ticket:
                if (
                    flight.plan.changes_state
                ):  # So that a former owner's release cannot apply to this call.
                    flight.id = next(self._world.ids)
                self._world.calls.submit(flight)
            else:
                partition.tickets.start(flight, now)

    # Leaving

    def cancel(self, identity: tuple[str, str, str], timestamp_ms: int, now: float) -> None:
        if waiter := self.waiting.get(identity):
            return self.leave(waiter, CANCELLED, now, urgent=True)
        self.early_cancels[identity] = timestamp_ms
        if len(self.early_cancels) > _MAX_EARLY_CANCELS:
            self.early_cancels.popitem(last=False)

    def _expire(self, waiter: Waiter, now: float) -> None:
        flight = waiter.flight
        if flight and waiter.caller == KEEPER and flight.count == 1:
            if not flight.launched and not self._partition.warm:  # It may have an answer.
                return self._timers.add(now + 1, self._expire, waiter)
            self._partition.tickets.cancel(flight, now)
            return self.finish(flight, failed(EXPIRED), now)
        self.leave(waiter, EXPIRED, now)

    def leave(self, waiter: Waiter, why: Fault, now: float, urgent: bool = False) -> None:
        flight = waiter.flight
        assert flight is not None
        self._remove(flight, waiter, urgent)
        self._turn_away(flight, waiter, why, now)
        if flight.count:
            return
        flight.wanted, flight.soonest, flight.empty_since = False, inf, now
        if flight.key == flight.plan.fingerprint and not flight.plan.stream:
            self._timers.add(now + _LINGER_S, self._give_up, flight)
        elif not (flight.plan.changes_state and flight.running):
            self._abandon(flight, now)

    def _remove(self, flight: Flight, waiter: Waiter, urgent: bool = False) -> None:
        rank = flight.ranks[waiter.resolved.priority]
        del rank[waiter]
        if not rank:
            del flight.ranks[waiter.resolved.priority]
        flight.count -= 1
        self.charge(flight, -_WAITER_BYTES)
        self._forget(waiter, urgent)

    def _forget(self, waiter: Waiter, urgent: bool) -> None:
        if self.waiting.get(identity := waiter.identity) is waiter:
            del self.waiting[identity]
        self._journal.finish(waiter, urgent)
        waiter.flight = None  # A timer may hold the waiter for a while yet.

    def _turn_away(self, flight: Flight, waiter: Waiter, why: Fault, now: float) -> None:
        if waiter.caller == KEEPER:
            return
        reply = wire.failure(why, flight.plan.fingerprint)
        self._post.reply(
            waiter.resolved.tenant, waiter.caller, waiter.id, wire.encode_unaddressed(reply)
        )
        self._audit.left(flight, outcome := waiter.outcome(why.status), why, now)
        if len(flight.left) < _MAX_LEFT:
            flight.left.append(outcome)

    def _give_up(self, flight: Flight, now: float) -> None:
        # A running call is let finish into the cache.
        if not flight.count and not flight.running and now >= flight.empty_since + _LINGER_S:
            self._abandon(flight, now)

    def _abandon(self, flight: Flight, now: float) -> None:
        self._partition.tickets.cancel(flight, now)
        self._close(flight)
        self._world.calls.abort(flight)
        if not flight.running:  # Otherwise it is audited once its attempt is known.
            self._audit.landed(flight, None, [], now)

    def _close(self, flight: Flight) -> None:
        flight.done = True
        del self.by_key[flight.key]
        self.charge(flight, -flight.size)
        for waiter in flight.waiters:
            self._forget(waiter, urgent=flight.acting or bool(flight.children))
        self._partition.tickets.close(flight)

    def disown(self) -> None:
        """Another worker has the partition. Only running attempts go on, into `results`."""
        for flight in list(self.by_key.values()):
            flight.wanted = False
            if not flight.running:
                if flight.launched and flight.lease_until:
                    self._release(flight)
                self._close(flight)
                self._world.calls.abort(flight)

    def _release(self, flight: Flight) -> None:
        """Tell the new owner not to wait for the lease, unless the call may have changed state."""
        if not flight.acting:
            word = Answer(
                v=1, form="released", key=flight.key, flight=flight.id, until=flight.lease_until
            )
            self._post.store(word, False)

    # Word from the dispatcher

    def on_part(
        self, flight: Flight, attempt: str, data: bytes, text: Transcript | None = None
    ) -> None:
        """`text` is the stream up to the end of `data`, if the caller keeps it anyway."""
        if flight.done:
            return
        if flight.text is None or attempt != flight.attempt:
            flight.attempt, flight.text = attempt, text or Transcript()
        if text is None:
            flight.text.add(data)
        self.charge(flight, flight.text.size - flight.text_size)
        flight.text_size = flight.text.size
        if at := len(flight.text) - len(data):
            return self._post.reply_all(flight.waiters, _part(flight, at, data), stream=flight.key)
        for served in ("called", "joined"):
            waiters = [each for each in flight.waiters if _served(flight, each) == served]
            self._post.reply_all(waiters, _part(flight, 0, data, served), stream=flight.key)

    def on_attempt(self, flight: Flight, attempt: Attempt) -> None:
        if flight.acting and attempt.result in ("unsent", "throttled"):
            self.mark(flight, acting=False, lease_until=flight.lease_until)

    def mark(self, flight: Flight, acting: bool | None = None, lease_until: float = 0) -> None:
        flight.acting = flight.acting if acting is None else acting
        flight.lease_until = lease_until
        for waiter in flight.waiters:
            self._journal.touch(waiter)

    def on_delay(self, flight: Flight, until: float, why: Fault, now: float) -> None:
        for waiter in [waiter for waiter in flight.waiters if waiter.deadline < until]:
            self.leave(waiter, why, now)
        flight.soonest = min((waiter.deadline for waiter in flight.waiters), default=inf)

    def on_outage(self, flight: Flight, why: Fault, now: float) -> None:
        for waiter in [each for each in flight.waiters if not each.resolved.options.wait_for_route]:
            self.leave(waiter, why, now)

    def on_dropped(self, flight: Flight, now: float) -> None:
        if flight.done:
            if flight.attempts and flight.attempts[-1].result == "cancelled":
                self._audit.landed(flight, None, [], now)
        elif not self._partition.owned:
            self._release(flight)
            self._abandon(flight, now)
        elif flight.key != flight.plan.fingerprint:
            self._abandon(flight, now)
        else:
            self._give_up(flight, now)

    # Landing

    def finish(self, flight: Flight, answer: Answer, now: float) -> None:
        """Store the answer, and give it to everyone whose deadline has not passed."""
        plan = flight.plan
        if flight.done:  # It was abandoned, but its batch went on.
            return self._audit.landed(flight, answer if flight.attempts else None, [], now)
        answer.key, answer.flight, answer.fingerprint = flight.key, flight.id, plan.fingerprint
        answer.tenant, answer.at = plan.resolved.tenant, now
        answer.first, answer.through = flight.first, self._partition.position
        answer.pinned = plan.changes_state or bool(plan.resolved.ticket)
        if ttl_s := _reuse_s(flight, answer):
            answer.until = now + ttl_s
        # A refresh must also replace a copy on disk, or that would be served again later.
        replaces = flight.refresh and self._world.answers.may_be_on_disk(flight.key)
        self._post.store(answer, flight.kept or replaces)
        if flight.refresh and flight.key == plan.fingerprint:
            self._post.replaced(flight.key)

        groups: dict[tuple[str, str], list[Waiter]] = {}
        told: list[Outcome] = []
        for waiter in flight.waiters:
            if waiter.deadline <= now:
                self._turn_away(flight, waiter, EXPIRED, now)
            elif waiter.caller != KEEPER:
                served = _served(flight, waiter)
                groups.setdefault((served, waiter.shape), []).append(waiter)
                told.append(waiter.outcome(served))
        streamed = flight.text and answer.attempt == flight.attempt and not answer.error
        sent = len(flight.text or b"") if streamed else 0
        for (served, shape), waiters in groups.items():
            tails = _tails(answer, plan, served, shape, sent)
            self._post.reply_all(waiters, tails, stream=flight.key if flight.text else "")
        self._audit.landed(flight, answer, told, now)
        if answer.error and answer.error.code != "cancelled":
            self._dead_letter(flight, answer.error, told, now)
        self._close(flight)

    def _dead_letter(self, flight: Flight, why: Fault, told: list[Outcome], now: float) -> None:
        # A ticket writes its own, for the request that its caller made.
        callers = [
            outcome for outcome in told or flight.left if not outcome.caller.startswith(TICKET)
        ]
        if callers:
            plan = flight.plan
            event = wire.write_event(callers[0].id, callers[0].caller, plan.resolved.raw, plan.body)
            fields = plan.resolved.tenant, event.decode(), flight.id, callers, flight.attempts
            self._post.dead_letter(DeadLetter(1, "failed", now, why, *fields, offset=flight.first))

    def adopt(self, flight: Flight, entry: Cached, now: float) -> None:
        """A former owner has finished this flight."""
        for waiter in flight.waiters:
            if waiter.deadline <= now:
                self._turn_away(flight, waiter, EXPIRED, now)
            elif waiter.caller != KEEPER:
                self.hit(entry, flight.plan, waiter, now)
        self._close(flight)


def _reuse_s(flight: Flight, answer: Answer) -> float:
    plan, code = flight.plan, answer.error and answer.error.code
    if plan.resolved.options.job or (code == "outcome_unknown" and flight.key != plan.fingerprint):
        return DAY_S
    if plan.changes_state:
        return 0 if code and (answer.http_status < 500 or code in _NEVER_RAN) else DAY_S
    if plan.resolved.ticket:
        # A retry is free to try again only if the first was not paid for.
        return DAY_S if code is None else 0
    if flight.key != plan.fingerprint:
        return 0 if code else MIN_STAY_S  # Only the very same request can find it.
    return flight.ttl_s if answer.reusable else 0


def _tails(
    answer: Answer, plan: Plan | None, served: str, shape: str, sent: int = 0
) -> list[bytes]:
    reply = answer.reply(served, shape, plan and plan.target.endpoint, sent)
    if plan and answer.key != plan.fingerprint:
        reply.unshared, reply.reusable_until = plan.unshared or None, None
    return wire.encode_unaddressed(reply)


def _served(flight: Flight, waiter: Waiter) -> str:
    if waiter.offset != flight.first:
        return "joined"
    return flight.children.served if flight.children else "called"


def _part(flight: Flight, at: int, data: bytes, served: str | None = None) -> list[bytes]:
    reply = wire.WireReply(
        v=1, id="", caller="", status="part", attempt=flight.attempt, at=at, text=data.decode()
    )
    if not at:
        reply.content_type, reply.flight = STREAM, flight.id
        reply.unshared, reply.fingerprint = flight.plan.unshared or None, flight.plan.fingerprint
        reply.served, reply.route = served, flight.route or None
    return wire.encode_unaddressed(reply)
