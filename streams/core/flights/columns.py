"""Answering columns: requests that carry many inputs to embed, all of one partition.

A column is one flight, one waiter, one reply and one audit record. Each input is still found in the
store, shared and called for on its own.
"""

from __future__ import annotations

from itertools import groupby

from ....schemas.errors import Fault
from ....schemas.events import wire
from ....schemas.planning import embeddings
from ....schemas.planning.inputs import body_of
from ....schemas.stored.answer import Answer
from ....schemas.stored.audit import Attempt, Outcome, Trail
from ....schemas.stored.blocks import Block, flight_in
from ....schemas.stored.tally import part_of_a_call
from ..state.partition_state import PartitionState
from ..state.store import IndexLost
from .call import FlightCall
from .column import Column
from .flight import Flight, FlightTable
from .following import Following, SharedInputs, wake_followers
from .responder import EXPIRED, Responder


class InputCall(FlightCall, kw_only=True):
    flight: Flight
    column: Column


class Columns:
    """The `CallListener` of its columns' calls."""

    def __init__(
        self, state: PartitionState, table: FlightTable, responder: Responder, shared: SharedInputs
    ) -> None:
        self._state, self._context = state, state.context
        self._table, self._responder, self._shared = table, responder, shared

    # Asking

    def advance(self, flight: Flight, column: Column, now: float) -> None:
        """Find, follow or call for each input that is waiting for nothing."""
        own, keys = Following(self._table, flight), column.inputs.fingerprints
        column.woken = True
        while column.woken and flight.count and not column.asking:
            column.woken = False
            due = [
                index
                for index, call in column.awaited.items()
                if call is None or own not in (call.followers or ())
            ]
            try:
                stored = self._context.store.find_answers([keys[n] for n in due], kept=flight.kept)
            except IndexLost:
                return  # It is started again when the partition is warm.
            self._ask(flight, column, self._take_stored(flight, column, due, stored, now))
        self._move_on(flight, column, now)

    def _take_stored(
        self, flight: Flight, column: Column, due: list[int], stored: dict[str, Answer], now: float
    ) -> list[tuple[int, Answer | None]]:
        """Returns the other inputs, each with its stored vector if that is only in doubt."""
        keys = column.inputs.fingerprints
        missing: list[tuple[int, Answer | None]] = []
        doubted: list[tuple[float, int, Answer]] = []
        size = 0
        for index in due:
            answer = stored.get(keys[index])
            if answer and self._responder.was_in_time(flight, answer):
                paid = answer.first == flight.offset and keys.index(keys[index]) == index
                served = "called" if paid else "joined"
            elif not answer or not flight.accepts(answer, now):
                missing.append((index, None))
                continue
            elif self._shared.may_serve(flight, answer):
                served = "cached"
            else:
                doubted.append((answer.at, index, answer))
                continue
            del column.awaited[index]
            column.answers[index], column.served[index] = answer, served
            size += len(answer.body)
            if answer.error:
                self._note_shared_failure(flight, column, index, now)
        self._table.charge(flight, size)
        # The oldest is checked, since it vouches for all the others.
        return missing + [(index, answer) for _, index, answer in sorted(doubted)]

    def _ask(self, flight: Flight, column: Column, due: list[tuple[int, Answer | None]]) -> None:
        shared, keys, plan = self._shared, column.inputs.fingerprints, flight.plan
        waiter = next(flight.waiters)
        assert plan.resolved.options.column is not None
        request_inputs = plan.resolved.options.column.of
        part = part_of_a_call(waiter.outcome("called"))
        column.asking = True
        for index, doubted in due:
            if not flight.count:  # The dispatcher has said that it would wait in vain.
                break
            if leader := shared.follow(flight, keys[index], doubted=doubted):
                column.awaited[index] = leader
                continue
            call = InputCall(
                id=flight.id,
                plan=column.plan_of(index),
                priority=waiter.resolved.priority,
                trace=waiter.trace,
                soonest=waiter.deadline,
                request_inputs=request_inputs,
                part_of_a_call=part,
                journal=self._state.batches,
                listener=self,
                flight=flight,
                column=column,
            )
            if doubted:
                shared.make_check(call, doubted)
            del column.awaited[index]
            column.calls[call], shared.of_columns[keys[index]] = index, call
            self._context.dispatcher.submit(call)
        column.asking = False

    def withdraw(self, flight: Flight, column: Column, now: float) -> None:
        """Give up the calls that have not begun. The others finish into the store."""
        idle = [call for call in column.calls if call.running is None]
        for call in list(column.calls):
            self._context.dispatcher.abort(call)
        for call in idle:
            self._give_up(column, call)
        self.store(flight, now)
        wake_followers(idle, now)
        self._move_on(flight, column, now)

    def _give_up(self, column: Column, call: FlightCall) -> None:
        column.awaited[column.calls.pop(call)] = None
        column.count_attempts(call)
        self._shared.of_columns.pop(call.plan.fingerprint, None)

    # Storing

    def store(self, flight: Flight, now: float) -> None:
        """Write the vectors that have come, and let their followers have them."""
        column = flight.column
        if not column or not column.unstored:
            return
        calls, column.unstored = column.unstored, {}
        answered = [
            (call.plan.fingerprint, answer)
            for call, index in calls.items()
            if (answer := column.answers[index])
        ]
        for _, alike in groupby(answered, lambda pair: (pair[1].attempt, len(pair[1].body))):
            keys, answers = zip(*alike, strict=True)
            self._store_block(flight, keys, answers, now)
        wake_followers(calls, now)

    def _store_block(
        self, flight: Flight, keys: tuple[str, ...], answers: tuple[Answer, ...], now: float
    ) -> None:
        store, publisher, common = self._context.store, self._state.publisher, answers[0]
        name = next(self._context.ids)
        self._responder.stamp(flight, common, now)
        common.key, common.fingerprint, common.flight = "", "", name
        common.until = now + flight.ttl_s if common.reusable and flight.ttl_s else 0
        block = Block.of(common, keys=keys, answers=answers)
        # A refresh must also replace a copy on disk, or that would be served again later.
        kept = flight.kept or (flight.refresh and any(map(store.may_be_on_disk, keys)))
        publisher.store_block(block, kept=kept, leased=bool(flight.lease_until))
        for slot, (key, answer) in enumerate(zip(keys, answers, strict=True)):
            answer.flight, answer.at = flight_in(name, slot), now
            self._shared.of_columns.pop(key, None)
            if flight.refresh:
                publisher.replaced(key)
        self._table.charge(flight, len(block.vectors))

    # Ending

    def _move_on(self, flight: Flight, column: Column, now: float) -> None:
        if column.calls or column.asking or flight.done:
            return
        self.store(flight, now)
        # That may have woken this very column. After a move, the new owner answers it.
        if flight.done or column.calls or not self._state.owned:
            return
        if not flight.count:
            self.end(flight, column, outcomes=[], now=now)
        elif not column.awaited:
            self._finish(flight, column, now)

    def _finish(self, flight: Flight, column: Column, now: float) -> None:
        if self._forget_retired(flight, column):
            return self._table.start(flight, now)
        outcomes: list[Outcome] = []
        for waiter in flight.waiters:
            if waiter.deadline <= now:
                self._responder.turn_away(flight, waiter, EXPIRED, now)
            else:
                reply = column.reply(waiter.id, flight=flight.id)
                self._state.publisher.reply_to_column(waiter.resolved.tenant, waiter.caller, reply)
                outcomes.append(waiter.outcome("called"))
        self.end(flight, column, outcomes=outcomes, now=now)

    def _forget_retired(self, flight: Flight, column: Column) -> bool:
        """Whether some of its stored vectors have turned out to be those of a former model."""
        if "cached" not in column.served:
            return False
        retired_at = self._context.checks.of(flight.plan).retired_at
        for index, answer in enumerate(column.answers):
            if answer and answer.at <= retired_at and column.served[index] == "cached":
                column.answers[index], column.served[index] = None, ""
                column.awaited[index] = None
        return bool(column.awaited)

    def end(self, flight: Flight, column: Column, *, outcomes: list[Outcome], now: float) -> None:
        if flight.lease_until:  # No answer is stored under its own key, to end the lease.
            self._table.release(flight)
        record = self._responder.ending_of(flight, None, outcomes, now)
        column.describe(record)
        self._state.audit.records.append(record)
        self._table.end(flight, now)

    # Inputs that fail. Each is stored, audited and dead-lettered as a request of its own.

    def _fail(self, call: InputCall, index: int, answer: Answer, now: float) -> None:
        flight, column, key = call.flight, call.column, call.plan.fingerprint
        plan = call.plan
        plan.body = body_of(flight.plan, column.inputs, [index])
        options = wire.change_options(plan.resolved.raw, column=None)
        plan.resolved = self._context.planner.resolve_options(options)
        own = Flight(
            key=key,
            id=next(self._context.ids),
            plan=plan,
            offset=flight.offset,
            sent_at=flight.sent_at,
            began=flight.began,
            shared=True,
            lane=flight.lane,
            call=call,
            joined=1,
        )
        self._responder.stamp(own, answer, now)
        self._state.publisher.store_answer(answer, kept=False)
        outcomes = self._outcomes(flight, column, index, "called")
        column.failed[index] = self._responder.ending_of(own, answer, outcomes, now)
        assert answer.error is not None
        self._responder.dead_letter(own, answer.error, outcomes, now)
        self._shared.of_columns.pop(key, None)

    def _note_shared_failure(self, flight: Flight, column: Column, index: int, now: float) -> None:
        trail, answer = Trail(self._state.number), column.answers[index]
        assert answer is not None
        for outcome in self._outcomes(flight, column, index, column.served[index]):
            trail.hit(answer, outcome, now, flight.plan.resolved.options.url)
        column.failed[index] = trail.records[0]

    def _outcomes(self, flight: Flight, column: Column, index: int, served: str) -> list[Outcome]:
        options, count = flight.plan.resolved.options.column, len(column.served)
        assert options is not None
        outcomes = [waiter.outcome(served) for waiter in flight.waiters]
        for each in outcomes:
            each.id = embeddings.id_in_column(each.id, options.places, options.of or count, index)
        return outcomes

    # As the listener of calls

    def on_answer(self, call: FlightCall, answer: Answer, now: float) -> None:
        assert isinstance(call, InputCall)
        flight, column = call.flight, call.column
        if (index := column.calls.pop(call, None)) is None:
            return  # It was withdrawn while it waited for a probe.
        if call.doubted:
            self._shared.finish_check(call, answer, now)
        column.answers[index], column.served[index] = answer, "called"
        if answer.error:
            self._fail(call, index, answer, now)
            wake_followers([call], now)
        else:
            column.count_attempts(call)
            if not column.unstored:  # In case its other inputs wait for a later call.
                self._state.timers.add(now, self.store, flight)
            column.unstored[call] = index
            if call.followers and column.calls and not column.running:
                self.store(flight, now)
        self._move_on(flight, column, now)

    def on_dropped(self, call: FlightCall, now: float) -> None:
        assert isinstance(call, InputCall)
        if call in call.column.calls:
            self._give_up(call.column, call)
            wake_followers([call], now)
            self._table.start(call.flight, now)  # Its request may have come again.

    def on_delay(self, call: FlightCall, until: float, why: Fault, now: float) -> None:
        assert isinstance(call, InputCall)
        for each in call.hearers(Following(self._table, call.flight)):
            each.on_delay(until, why, now)

    def on_outage(self, call: FlightCall, why: Fault, now: float) -> None:
        assert isinstance(call, InputCall)
        for each in call.hearers(Following(self._table, call.flight)):
            each.on_outage(why, now)

    def on_attempt(self, call: FlightCall, attempt: Attempt) -> None:
        """Attempts are counted once their call has ended."""

    def on_part(self, call: FlightCall, attempt: str, data: bytes) -> None:
        raise AssertionError("Vectors are not streamed")

    def before_acting(self, call: FlightCall) -> None:
        raise AssertionError("Embedding changes no state")
