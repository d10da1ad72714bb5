"""The flights of one partition: beginning them, joining and leaving them, and ending them."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from ....schemas.bodies.transcript import Transcript
from ....schemas.errors import CONFLICT, Fault, fault
from ....schemas.planning.embeddings import request_inputs
from ....schemas.planning.plan import Plan, Work
from ....schemas.stored.answer import Answer, failed
from ....schemas.stored.audit import Attempt
from ....schemas.stored.cache import Cached
from ....schemas.stored.tally import part_of_a_call
from ..state.partition_state import PartitionState
from ..state.store import IndexLost
from .call import FlightCall
from .children import Children
from .column import Column
from .columns import Columns
from .flight import Flight, Keeper, State, Waiter, lane_of
from .following import Following, SharedInputs, wake_followers
from .responder import Responder
from .reuse import reusable_s
from .tickets import Tickets

UNKNOWN = fault("outcome_unknown", "A worker stopped during this call, which may have run")
_SHED = fault("shed", "Too many requests wait for this answer", retry_after_s=1)

# An SDK that has timed out is about to ask again.
_LINGER_S = 30
_WAITER_BYTES = 700
_FLIGHT_BYTES = 2500
_INPUT_BYTES = 1500  # Of a column, until it has its vector.
_VECTOR_BYTES = 4000  # Set aside for each input that a ticket will gather.


class Flights:
    """The `CallListener` of its flights' calls."""

    def __init__(self, state: PartitionState, responder: Responder) -> None:
        self._state, self._context, self._responder = state, state.context, responder
        self._journal, self._timers = state.journal, state.timers
        self.by_key: dict[str, Flight] = {}
        self.waiting: dict[tuple[str, str, str], Waiter] = {}  # By tenant, caller and id.
        # Also has ended flights, for as long as the dispatcher may still report on their calls.
        self._by_call: dict[FlightCall, Flight] = {}
        self._tickets, self._inputs = Tickets(self), SharedInputs(state, self)
        self.columns = Columns(state, self, responder, self._inputs)

    # Beginning

    def arrive(self, key: str, plan: Plan, waiter: Waiter, now: float) -> None:
        """Join the key's flight, or begin one."""
        if flight := self.by_key.get(key):
            if plan.resolved.ticket and flight.plan.fingerprint != plan.fingerprint:
                self._responder.refuse(plan, waiter, CONFLICT, now)
            else:
                self.join(flight, plan, waiter, now)
            return
        flight = self.create(
            key,
            plan,
            id=next(self._context.ids),
            offset=waiter.offset,
            sent_at=waiter.sent_at,
            began=now,
            trace=waiter.trace,
            child_id=waiter.event_name(plan.body) if plan.is_ticket else "",
        )
        if plan.batch_key and flight.call:
            flight.call.request_inputs = request_inputs(plan, waiter.id)
            flight.call.part_of_a_call = part_of_a_call(waiter.outcome("called"))
        if plan.changes_state:
            position = self._state.position
            flight.may_have_acted = position.may_have_handled(waiter.offset, waiter.sent_at)
        self.join(flight, plan, waiter, now)
        if plan.resolved.ticket:
            # An economy call uses up the time that it is given, so that must be its caller's.
            is_thrifty = plan.resolved.economy and not plan.changes_state
            spare_s = (
                0 if plan.resolved.options.job or is_thrifty else self._context.settings.timeout_s
            )
            self.keep(flight, until=max(waiter.deadline + 0.001, now + spare_s))
        if flight.shared and (window_ms := plan.resolved.sharing.window_ms):
            self._timers.add(now + window_ms / 1000, self.start, flight)
        else:
            self.start(flight, now)

    def create(
        self,
        key: str,
        plan: Plan,
        *,
        id: str,
        offset: int,
        sent_at: float,
        began: float,
        trace: str,
        child_id: str,
    ) -> Flight:
        """A pending flight that nobody has joined yet."""
        flight = self.by_key[key] = Flight(
            key=key,
            id=id,
            plan=plan,
            offset=offset,
            sent_at=sent_at,
            began=began,
            shared=key == plan.fingerprint,
            lane=lane_of(plan),
            kept=plan.kept,
        )
        if plan.is_ticket:
            flight.children = Children(
                self._state,
                self._tickets,
                ticket=key,
                plan=plan,
                id=child_id,
                offset=offset,
                trace=trace,
            )
        elif plan.column:
            flight.column = Column(plan, plan.column)
            self.charge(flight, _INPUT_BYTES * plan.inputs)
        else:
            priority = plan.resolved.priority
            call = FlightCall(id=id, plan=plan, priority=priority, trace=trace, listener=self)
            call.key, call.journal = key, self._state.batches
            flight.call, self._by_call[call] = call, flight
        vectors = _VECTOR_BYTES * plan.inputs if plan.work is Work.SPLIT else 0
        self.charge(flight, _FLIGHT_BYTES + 2 * len(plan.body) + len(plan.input_json) + vectors)
        return flight

    def start(self, flight: Flight, now: float) -> None:
        """Start its work, unless that is done already, or a former owner is still at it."""
        state = self._state
        if flight.done or not state.owned or (flight.kept and not state.warm):
            return
        if flight.column and flight.unstarted and flight.lease_until <= now:
            flight.move_to(State.CALLING)
            flight.lease_until = 0
        if flight.column and flight.state is State.CALLING:
            return self.columns.advance(flight, flight.column, now)
        if not flight.unstarted:
            return
        try:
            stored = self._context.store.find_answer(flight.key, kept=flight.kept)
        except IndexLost:
            return  # It is started when the partition is warm again.
        if stored and self.is_answer_to(flight, stored.answer):
            self.adopt(flight, stored, now)
        elif flight.lease_until > now:
            flight.move_to(State.LEASED)
            self._timers.add(flight.lease_until, self.start, flight)
        elif flight.may_have_acted:
            self.finish(flight, failed(UNKNOWN), now)
        elif call := flight.call:
            is_input = flight.shared and flight.plan.batch_key
            if is_input and not self._inputs.needs_call(flight, stored, now):
                return
            flight.move_to(State.CALLING)
            flight.lease_until = 0
            if flight.plan.changes_state:  # So that no former owner's release applies to this call.
                flight.id = call.id = next(self._context.ids)
            self._context.dispatcher.submit(call)
        elif children := flight.children:
            flight.move_to(State.DELEGATED)
            if children.sent:  # By a former owner.
                children.probe_later(now)
            else:
                children.send(now)

    def charge(self, flight: Flight, size: int) -> None:
        flight.size += size
        self._context.memory.charge(flight.lane, size)

    # Joining

    def join(self, flight: Flight, plan: Plan, waiter: Waiter, now: float) -> None:
        """`plan` is the waiter's own."""
        twin = self.waiting.get(identity := waiter.identity)
        is_full = flight.count >= waiter.resolved.sharing.max_waiters
        if twin and twin.flight is flight and twin.shape == waiter.shape:
            if twin.deadline >= waiter.deadline:
                return  # Written or read twice.
            waiter.offset = twin.offset
            flight.joined -= 1
            self._remove(flight, twin)
        elif is_full and not self._make_room(flight, waiter.resolved.priority, now):
            return self._responder.turn_away(flight, waiter, _SHED, now)

        waiter.flight = flight
        self.waiting[identity] = waiter
        flight.add(waiter, plan)
        self.charge(flight, _WAITER_BYTES)
        self._journal.add(waiter)
        self._timers.add(waiter.deadline, self._expire, waiter)
        if flight.stream:
            self._responder.send_missed(flight, waiter)
        if call := flight.call:
            self._press(flight, call, waiter)
        if flight.follows or (flight.column and flight.state is State.CALLING):
            self.start(flight, now)

    def _make_room(self, flight: Flight, priority: int, now: float) -> bool:
        """Shed the latest waiter of the lowest priority, if that is below this one."""
        lowest = min(flight.ranks, default=priority)
        if lowest < priority:
            self._remove(flight, last := next(reversed(flight.ranks[lowest])))
            self._responder.turn_away(flight, last, _SHED, now)
        return lowest < priority

    def _press(self, flight: Flight, call: FlightCall, waiter: Waiter) -> None:
        """The dispatcher must hear of a call that is wanted again, or is now more urgent."""
        priority, deadline = waiter.resolved.priority, waiter.deadline
        hurries = call.hurry_for(waiter.resolved)
        if hurries or not call.wanted or priority > call.priority or deadline < call.soonest:
            call.wanted = True
            call.priority, call.soonest = max(call.priority, priority), min(call.soonest, deadline)
            if flight.state is State.CALLING:
                self._context.dispatcher.submit(call, first=not call.active)

    def keep(self, flight: Flight, *, until: float) -> None:
        """Give a keyed ticket a keeper, unless it has one that lasts as long."""
        if flight.keeper and flight.keeper.deadline >= until:
            return
        self._remove_keeper(flight)
        keeper = flight.keeper = Keeper(offset=flight.offset, deadline=until, flight=flight)
        flight.count += 1
        self.charge(flight, _WAITER_BYTES)
        self._journal.add(keeper)
        self._timers.add(until, self._expire_keeper, keeper)

    # Leaving

    def leave(self, waiter: Waiter, why: Fault, now: float, *, urgent: bool = False) -> None:
        """`urgent`: it must be out of the table by the very next checkpoint."""
        flight = waiter.flight
        assert flight is not None
        self._remove(flight, waiter, urgent=urgent)
        self._responder.turn_away(flight, waiter, why, now)
        if flight.count:
            return
        flight.empty_since = now
        if call := flight.call:
            call.wanted, call.soonest = False, inf
            wake_followers([call], now)
        if flight.column:
            self.columns.withdraw(flight, flight.column, now)
        elif flight.shared and not flight.plan.stream:
            self._timers.add(now + _LINGER_S, self._abandon_if_idle, flight)
        elif not (flight.plan.changes_state and flight.running):
            self._abandon(flight, now)

    def _expire(self, waiter: Waiter, now: float) -> None:
        assert waiter.flight is not None
        self.leave(waiter, self._responder.expiry_of(waiter.flight, now), now)

    def _expire_keeper(self, keeper: Keeper, now: float) -> None:
        flight = keeper.flight
        assert flight is not None
        if flight.ranks:
            self._remove_keeper(flight)
        elif flight.unstarted and not self._state.warm:  # It may turn out to have an answer.
            self._timers.add(now + 1, self._expire_keeper, keeper)
        else:
            self.stop(flight, self._responder.expiry_of(flight, now), now)

    def _remove(self, flight: Flight, waiter: Waiter, *, urgent: bool = False) -> None:
        flight.remove(waiter)
        self.charge(flight, -_WAITER_BYTES)
        self._forget(waiter, urgent)

    def _remove_keeper(self, flight: Flight) -> None:
        if keeper := flight.keeper:
            flight.keeper = None
            flight.count -= 1
            self.charge(flight, -_WAITER_BYTES)
            self._forget(keeper, urgent=False)

    def _forget(self, member: Waiter | Keeper, urgent: bool) -> None:
        if isinstance(member, Waiter) and self.waiting.get(identity := member.identity) is member:
            del self.waiting[identity]
        self._journal.finish(member, urgent)
        member.flight = None  # A timer may hold the member for a while yet.

    # Ending

    def finish(self, flight: Flight, answer: Answer, now: float, served: str = "called") -> None:
        """Store the answer, and give it to the waiters. The first of them is told `served`."""
        publisher = self._state.publisher
        self._responder.stamp(flight, answer, now)
        if reuse_s := reusable_s(flight, answer):
            answer.until = now + reuse_s
        # A refresh must also replace a copy on disk, or that would be served again later.
        replaces = flight.refresh and self._context.store.may_be_on_disk(flight.key)
        publisher.store_answer(answer, kept=flight.kept or replaces)
        if flight.refresh and flight.shared:
            publisher.replaced(flight.key)
        self._responder.answer_waiters(flight, answer, served, now)
        self.end(flight, now)

    def stop(self, ticket: Flight, why: Fault, now: float) -> None:
        """Withdraw a ticket's children, and end it with this error."""
        if ticket.children:
            ticket.children.cancel(now)
        self.finish(ticket, failed(why), now)

    def adopt(self, flight: Flight, entry: Cached, now: float) -> None:
        self._responder.answer_waiters_from(flight, entry, now)
        self.end(flight, now)

    def _abandon_if_idle(self, flight: Flight, now: float) -> None:
        # A running call is let finish into the cache.
        if not flight.count and not flight.running and now >= flight.empty_since + _LINGER_S:
            self._abandon(flight, now)

    def _abandon(self, flight: Flight, now: float) -> None:
        if flight.children:
            flight.children.cancel(now)
        self.end(flight, now, abort=True)
        if not flight.running:  # Otherwise it is audited once its attempt is known.
            self._responder.audit_ending(flight, None, [], now)

    def end(self, flight: Flight, now: float, *, abort: bool = False) -> None:
        flight.move_to(State.ENDED)
        del self.by_key[flight.key]
        self.charge(flight, -flight.size)
        # Found in the table again, these would not just be answered again from the cache.
        urgent = flight.may_have_acted or flight.children is not None
        for member in flight.members:
            self._forget(member, urgent)
        if flight.children:
            flight.children.close()
        if call := flight.call:
            if abort:
                self._context.dispatcher.abort(call)
            if not call.active:
                del self._by_call[call]
            wake_followers([call], now)

    def release(self, flight: Flight) -> None:
        """Tell the new owner not to wait for the lease, unless the call may have changed state."""
        if not flight.may_have_acted:
            self._state.publisher.release(flight.key, flight.id, flight.lease_until)

    def is_answer_to(self, flight: Flight, answer: Answer) -> bool:
        return answer.flight == flight.id or self._responder.was_in_time(flight, answer)

    def journal_again(self, flight: Flight) -> None:
        for member in flight.members:
            self._journal.touch(member)

    # As the listener of calls

    def on_answer(self, call: FlightCall, answer: Answer, now: float) -> None:
        flight = self._by_call[call]
        if call.doubted:
            self._inputs.finish_check(call, answer, now)
        if not flight.done:
            return self.finish(flight, answer, now)
        # It was abandoned, but its batch went on.
        del self._by_call[call]
        self._responder.audit_ending(flight, answer if call.attempts else None, [], now)

    def on_dropped(self, call: FlightCall, now: float) -> None:
        if (flight := self._by_call.get(call)) is None:
            return
        wake_followers([call], now)
        if flight.done:
            del self._by_call[call]
            if call.attempts and call.attempts[-1].result == "cancelled":
                self._responder.audit_ending(flight, None, [], now)
        elif not self._state.owned:
            self.release(flight)
            self._abandon(flight, now)
        elif flight.shared:
            self._abandon_if_idle(flight, now)
        else:
            self._abandon(flight, now)

    def on_part(self, call: FlightCall, attempt: str, data: bytes) -> None:
        if not (flight := self._by_call[call]).done:
            self.stream(flight, attempt, data, call.transcript)

    def before_acting(self, call: FlightCall) -> None:
        flight = self._by_call[call]
        flight.may_have_acted = True
        self.journal_again(flight)

    def on_attempt(self, call: FlightCall, attempt: Attempt) -> None:
        flight = self._by_call[call]
        if flight.may_have_acted and attempt.result in ("unsent", "throttled"):
            flight.may_have_acted = False
            self.journal_again(flight)

    def on_delay(self, call: FlightCall, until: float, why: Fault, now: float) -> None:
        if flight := self._by_call.get(call):
            for each in call.hearers(Following(self, flight)):
                each.on_delay(until, why, now)
            call.soonest = min((waiter.deadline for waiter in flight.waiters), default=inf)

    def on_outage(self, call: FlightCall, why: Fault, now: float) -> None:
        if flight := self._by_call.get(call):
            for each in call.hearers(Following(self, flight)):
                each.on_outage(why, now)

    def turn_away(
        self, flight: Flight, whom: Callable[[Waiter], bool], why: Fault, now: float
    ) -> None:
        for waiter in list(flight.waiters):
            if waiter.flight and whom(waiter):
                self.leave(waiter, why, now)

    def stream(self, flight: Flight, attempt: str, data: bytes, text: Transcript | None) -> None:
        self.charge(flight, flight.add_part(attempt, data, text))
        self._responder.send_part(flight, data)

    def probe_children(self, now: float) -> None:
        for flight in self.by_key.values():
            if flight.children and flight.state is State.DELEGATED:
                flight.children.probe_later(now)
