"""One caller on Kafka: it sends each request to its owner's partition, and matches up replies.

The Python client, the gateway and the commands are all built on this.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Self

from ..schemas.bodies.lenient import UNREADABLE
from ..schemas.errors import Refusal, fault
from ..schemas.events import wire
from ..schemas.events.columns import ColumnReply
from ..schemas.events.public import WEBHOOK
from ..schemas.events.records import COLUMN, FORWARDED, TRANSIENT, Headers, Record
from ..schemas.events.topics import partition_of
from ..schemas.events.wire import WireReply
from ..schemas.planning import embeddings
from ..schemas.planning.inputs import inputs_of
from ..schemas.planning.plan import Inputs, Ownership, Plan
from ..schemas.planning.planner import Planner, planner_for
from ..schemas.settings.environment import SetupError
from ..schemas.stored.audit import Outcome
from ..schemas.stored.control import ALIVE_S
from ..transport.connection import Connection
from ..transport.control import Control
from ..transport.durable import DurableWrites
from ..transport.outbox import Outbox
from ..transport.session import Session
from ..transport.tasks import end, start_essential
from .columns import OutgoingColumn, columns_of
from .exchange import NO_ROOM, Arrival, Exchange, PendingRequest
from .listening import Listener
from .repeats import Repeats
from .replies import BROKEN, column_reply_in, reply_in
from .spool import Spool, SpooledReply, Spools, in_memory, spooled
from .spreading import Spreader

# The worker's own `expired` should come first, since that is the one in the audit.
_LATE_S = 0.2
_KAFKA_DOWN_S = 4
# With Kafka down, a flood of refusals must not fill the outbox with their audit.
_MAX_UNSENT_BYTES = 2**26
# Longer than it takes to replace a dead worker.
NO_WORKER_S = 6 * ALIVE_S
# Other tasks get a turn after this many inputs. Inputs sent together can share a provider call.
_PLANNED_AT_ONCE, _SENT_AT_ONCE, _COLUMNS_AT_ONCE = 128, 2048, 64
_EXPIRED = fault("expired", "The deadline passed with no word from a worker")
_UNAVAILABLE = fault("unavailable", "Kafka is not accepting requests", retry_after_s=2)
_CLOSED = fault("unavailable", "Carpool is shutting down", retry_after_s=1)
_ROUTED = ((FORWARDED, b""),)
_TRANSIENT, _OF_A_COLUMN = ((TRANSIENT, b""),), ((TRANSIENT, COLUMN),)


def new_id() -> str:
    return os.urandom(12).hex()


class Caller:
    """Use it in `async with`. It hears the replies that `tenants` get under its `name`.

    With `repeats`, a cache of recent answers, it answers a repeated request without Kafka.
    """

    def __init__(
        self,
        connection: Connection,
        tenants: Iterable[str],
        name: str = "",
        repeats: Repeats | None = None,
    ) -> None:
        self.connection, self._tenants = connection, list(tenants)
        self.name = name or f"client-{secrets.token_hex(6)}"
        self.repeats = repeats
        # With a bound on these, long answers come as `SpooledReply`, to be read a slice at a time.
        self.spools = Spools()
        self.outbox, self.control = Outbox(connection), Control(connection)
        self.durable = DurableWrites(connection, self.outbox)
        self._listener = Listener(connection, self.name, self._take)
        self._spreader = Spreader()
        self._pending: dict[str, PendingRequest] = {}
        self._with_transient = self._listener.with_transient
        self._closing = AsyncExitStack()

    async def __aenter__(self) -> Self:
        """Raises SetupError unless Kafka answers and a worker has run on these topics."""
        async with Session() as session:
            await session.open(self.outbox)
            await session.open(self.control)
            if why := self.control.cluster.why_closed:
                raise SetupError(why)
            if not self.control.cluster.policy:
                raise SetupError("No worker has run on these topics yet. Start one first.")
            await self.durable.start()
            session.push_async_callback(self._listener.close)
            await self.listen_for(self._tenants)
            if self.repeats:
                self.control.listeners.append(self.repeats.hear)
            session.push_async_callback(self._wind_up, start_essential(self._watch()))
            self._closing = session.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._closing.aclose()

    async def listen_for(self, tenants: Collection[str]) -> None:
        """Hear these tenants' replies too. Raises SetupError unless the workers have them all."""
        if unknown := set(tenants) - set(self.planner.policy.tenants):
            raise SetupError(f"The workers have no tenant {min(unknown)!r}")
        await self._listener.add(tenants)

    async def _wind_up(self, watching: asyncio.Task[None]) -> None:
        for pending in list(self._pending.values()):
            pending.exchange.fail(_CLOSED)
        await end(watching)
        self.flush_audit()

    @property
    def planner(self) -> Planner:
        """With the settings that the workers last published."""
        return planner_for(self.control.cluster.policy)

    @property
    def kafka_is_down(self) -> bool:
        return self.outbox.stalled_s > _KAFKA_DOWN_S

    async def call(self, plan: Plan, request_id: str, trace: str = "") -> WireReply:
        """The whole, final reply, errors included. Cancelling this withdraws the request.

        Here and in the other methods that wait for replies, `request_id` must be new.
        """
        if plan.inputs and not plan.resolved.ticket:
            replies = await self.call_inputs(plan, request_id, trace)
            return await self._gather(plan, replies) if isinstance(replies, list) else replies
        if self.repeats and (reply := self.repeats.find(plan, self.name, request_id, trace)):
            return reply
        exchange = Exchange(count=1, spools=self.spools)
        self._send(exchange, plan, request_id, trace)
        await self._complete(exchange, [request_id], plan.resolved.timeout_s)
        return self._handed_over(exchange.failure or _replies_of(exchange)[0])

    def _handed_over(self, reply: WireReply) -> WireReply:
        """Only a caller that has bounded its spools knows how to read a `SpooledReply`."""
        return reply if self.spools.bounded else in_memory(reply)

    async def _gather(self, plan: Plan, replies: list[WireReply]) -> WireReply:
        """Join the inputs' vectors into one answer, giving other tasks a turn now and then."""
        if len(replies) == 1:
            return embeddings.gather(plan, replies)
        body = Spool(self.spools)
        steps = embeddings.gather_in_steps(plan, replies, body.append)
        try:
            while True:
                next(steps)
                await asyncio.sleep(0)
        except StopIteration as stop:
            reply: WireReply = stop.value
        except OSError:
            reply = wire.failure(NO_ROOM)
        return reply if reply.error else self._handed_over(spooled(reply, body, size=body.size))

    async def call_inputs(
        self, plan: Plan, request_id: str, trace: str = ""
    ) -> list[WireReply] | WireReply:
        """Each input's reply, for `embeddings.vector_of`, or else the first failure."""
        if not plan.inputs:
            whole = in_memory(await self.call(plan, request_id, trace))
            return embeddings.input_replies(plan, whole)
        exchange, ids = Exchange(count=plan.inputs, spools=self.spools), list[str]()
        inputs = inputs_of(plan) if plan.inputs > 1 and self.takes_columns(plan) else None
        try:
            if inputs:
                asked = await self._send_columns(exchange, plan, inputs, ids, request_id, trace)
            else:
                asked = await self._send_each(exchange, plan, ids, request_id, trace)
        except asyncio.CancelledError:
            self._withdraw(ids)
            raise
        await self._complete(exchange, ids, plan.resolved.timeout_s)
        if not exchange.failure and embeddings.mixes_settings(asked, _replies_of(exchange)):
            return wire.failure(embeddings.UNSETTLED, plan.fingerprint)
        return exchange.failure or _replies_of(exchange)

    def takes_columns(self, plan: Plan) -> bool:
        """Whether the plan's inputs may travel many to a record."""
        has_topic = plan.resolved.tenant in self._with_transient
        # One input's id that is refused would take the others of its column with it.
        return has_topic and plan.shares_inputs and not plan.references

    async def _send_columns(
        self,
        exchange: Exchange,
        plan: Plan,
        inputs: Inputs,
        ids: list[str],
        request_id: str,
        trace: str,
    ) -> Sequence[str]:
        """Adds the ids that it sends to `ids`. Returns the inputs' fingerprints."""
        if self.kafka_is_down:
            self._refuse(exchange, plan, request_id, trace)
            return inputs.fingerprints
        every, partitions = range(plan.inputs), self.planner.policy.partitions
        for column in columns_of(plan, inputs, every, partitions=partitions, one_request=True):
            ids.append(column_id := embeddings.input_id(request_id, column.indexes[0], plan.inputs))
            pending = self._pending[column_id] = PendingRequest(
                exchange=exchange, index=column.indexes[0], partition=column.partition, plan=plan
            )
            asked = [inputs.fingerprints[index] for index in column.indexes]
            pending.on_column = partial(exchange.add_column, column.indexes, asked)
            self.write_column(column, caller=self.name, request_id=column_id, trace=trace)
            exchange.outbox_round = self.outbox.next_round
            if len(ids) % _COLUMNS_AT_ONCE == 0:
                await asyncio.sleep(0)
        return inputs.fingerprints

    async def _send_each(
        self, exchange: Exchange, plan: Plan, ids: list[str], request_id: str, trace: str
    ) -> Sequence[str]:
        """Likewise, with a request for each input."""
        plans: list[Plan] = []
        for each in embeddings.plan_inputs(self.planner, plan):
            plans.append(each)
            if len(plans) % _PLANNED_AT_ONCE == 0:
                await asyncio.sleep(0)
        for index, each in enumerate(plans):
            if index and index % _SENT_AT_ONCE == 0:
                await asyncio.sleep(0)
            ids.append(input_id := embeddings.input_id(request_id, index, len(plans)))
            if self.repeats and (reply := self.repeats.find(each, self.name, input_id, trace)):
                exchange.add(index, Arrival(reply))
            else:
                self._send(exchange, each, input_id, trace, index=index)
        return [each.fingerprint for each in plans]

    async def stream(
        self, plan: Plan, request_id: str, trace: str = ""
    ) -> AsyncGenerator[tuple[WireReply, bytes]]:
        """A stream's bytes as they come, each run with the first reply. A failure comes last."""
        if self.repeats and (reply := self.repeats.find(plan, self.name, request_id, trace)):
            reply = self.spools.stow(reply)
            for run in reply.slices() if isinstance(reply, SpooledReply) else [reply.content]:
                yield reply, run
            return
        exchange = Exchange(count=1, spools=self.spools, streamed=True)
        loop = asyncio.get_running_loop()
        self._send(exchange, plan, request_id, trace)
        timer = loop.call_later(plan.resolved.timeout_s + _LATE_S, exchange.fail, _EXPIRED)
        try:
            while (run := exchange.next_run()) or not exchange.over:
                if run and exchange.stream_head:
                    yield exchange.stream_head, run
                else:
                    exchange.wake = loop.create_future()
                    await exchange.wake
            if exchange.failure:
                yield exchange.failure, b""
        finally:
            timer.cancel()
            self._withdraw([request_id])

    async def submit(self, requests: Iterable[tuple[Plan, str]], trace: str = "") -> None:
        """Send requests whose replies nobody here waits for. Raises Refusal unless Kafka has them.

        A webhook's request is sent as its own caller, so that consumers can tell its replies.
        """
        if not self.kafka_is_down and not self.control.cluster.why_closed:
            for plan, request_id in requests:
                source = plan.resolved.options.source
                caller = f"{WEBHOOK}{source.webhook}" if source else self.name
                self.write(plan, caller, request_id, trace, durably=True)
            with suppress(TimeoutError):
                async with asyncio.timeout(_KAFKA_DOWN_S):
                    return await self.outbox.flush()
        raise Refusal.of(_UNAVAILABLE)

    async def ask_job(self, options: bytes, request_id: str) -> WireReply:
        """Poll or cancel a job. Raises Refusal if the options are invalid."""
        planner, exchange = self.planner, Exchange(count=1, spools=self.spools)
        resolved = planner.resolve_options(options)
        partition = partition_of(resolved.ticket, planner.policy.partitions)
        self._pending[request_id] = PendingRequest(
            exchange=exchange, index=0, partition=partition, plan=None
        )
        self._command(partition, options, request_id)
        exchange.outbox_round = self.outbox.next_round
        await self._complete(exchange, [request_id], resolved.timeout_s)
        return self._handed_over(exchange.failure or _replies_of(exchange)[0])

    def _send(
        self, exchange: Exchange, plan: Plan, request_id: str, trace: str, *, index: int = 0
    ) -> None:
        if self.kafka_is_down:
            return self._refuse(exchange, plan, request_id, trace)
        # A stream that breaks off can be replayed only from its replies, so those must last.
        is_transient = not plan.stream and plan.resolved.tenant in self._with_transient
        headers = _TRANSIENT if is_transient else ()
        if plan.ownership is Ownership.OWN:
            # Its id is new, so no other request will ever look for its flight.
            partition = self._spreader.partition(
                outbox_round=self.outbox.next_round, partitions=self.planner.policy.partitions
            )
            event = wire.write_event(request_id, self.name, plan.resolved.raw, plan.body, trace)
            topic = self.connection.topics.requests
            self.outbox.send(topic, partition, None, event, headers=headers + _ROUTED)
        else:
            partition = self.write(plan, self.name, request_id, trace, headers=headers)
        self._pending[request_id] = PendingRequest(
            exchange=exchange, index=index, partition=partition, plan=plan
        )
        exchange.outbox_round = self.outbox.next_round

    def _refuse(self, exchange: Exchange, plan: Plan, request_id: str, trace: str) -> None:
        if self.repeats:
            outcome = Outcome(
                caller=self.name,
                id=request_id,
                result="error",
                offset=-1,
                key_name=plan.resolved.options.key_name,
                shape=plan.shape,
                traceparent=trace,
            )
            self.repeats.refused(plan.resolved.tenant, outcome, _UNAVAILABLE, plan)
        exchange.fail(_UNAVAILABLE)

    def write(
        self,
        plan: Plan,
        caller: str,
        request_id: str,
        trace: str,
        durably: bool = False,
        headers: Headers = (),
    ) -> int:
        """Send a request as `caller`, and give its partition. Nobody here waits for the reply."""
        key, partition = plan.key(caller, request_id), plan.partition
        if key is not plan.fingerprint:
            partition = partition_of(key, self.planner.policy.partitions)
        event = wire.write_event(request_id, caller, plan.resolved.raw, plan.body, trace)
        send = self.durable.send if durably else self.outbox.send
        send(self.connection.topics.requests, partition, key.encode(), event, None, headers)
        return partition

    def write_column(
        self, column: OutgoingColumn, *, caller: str, request_id: str, trace: str = ""
    ) -> None:
        """Its reply comes on the transient topic, unless it fails as a whole."""
        event = wire.write_event(request_id, caller, column.options, column.body, trace)
        topic = self.connection.topics.requests
        self.outbox.send(topic, column.partition, None, event, headers=_OF_A_COLUMN)

    def _command(self, partition: int, options: bytes, request_id: str) -> None:
        event = wire.write_event(request_id, self.name, options, b"null")
        self.outbox.send(self.connection.topics.requests, partition, None, event, headers=_ROUTED)

    async def _complete(self, exchange: Exchange, ids: list[str], timeout_s: float) -> None:
        """Wait until the exchange is over. Whatever ends the wait, nothing is left pending."""
        timer = asyncio.get_running_loop().call_later(timeout_s + _LATE_S, exchange.fail, _EXPIRED)
        try:
            await exchange.wake
        finally:
            timer.cancel()
            if exchange.missing:
                expired = exchange.failure is not None and exchange.failure.status == "expired"
                self._withdraw(ids, cancel=not expired)

    def _withdraw(self, ids: list[str], *, cancel: bool = True) -> None:
        """Stop waiting for these requests and, with `cancel`, tell their workers so."""
        for request_id in ids:
            pending = self._pending.pop(request_id, None)
            if pending and pending.plan and cancel:
                options = wire.cancel_options(pending.plan.resolved.tenant)
                self._command(pending.partition, options, request_id)

    def _take(self, run: list[Record]) -> None:
        own = self.name.encode()
        for record in run:
            if record.key != own:
                continue
            try:
                if column := column_reply_in(record):
                    self._deliver_column(column)
                elif reply := reply_in(record):
                    self._deliver(reply)
            except UNREADABLE:  # Its content is not what it claims to be.
                continue

    def _deliver_column(self, reply: ColumnReply) -> None:
        pending = self._pending.get(reply.id)
        if pending and pending.on_column:
            del self._pending[reply.id]
            with suppress(ValueError, LookupError):  # Anyone with access may write to the topic.
                pending.on_column(reply)

    def _deliver(self, reply: WireReply) -> None:
        arrival, answered = Arrival(reply), None
        for request_id in (reply.id, *reply.also):
            # Replies come at least once. After the first final one, the id is no longer known.
            pending = self._pending.get(request_id)
            if pending and pending.exchange.add(pending.index, arrival):
                answered = self._pending.pop(request_id).plan
        if self.repeats and answered and arrival.whole:
            self.repeats.keep(answered, arrival.whole)

    async def _watch(self) -> None:
        """Flush the audit, and fail the calls that an outage of Kafka or workers has stranded."""
        while True:
            await asyncio.sleep(0.25)
            self.flush_audit()
            if self.kafka_is_down:
                for pending in self._pending.values():
                    if pending.exchange.outbox_round > self.outbox.acknowledged_round:
                        pending.exchange.fail(_UNAVAILABLE)
            if time.time() > self.control.cluster.heard_at + NO_WORKER_S:
                # Other requests can wait for a new worker. A stream that has begun cannot.
                for pending in self._pending.values():
                    if pending.exchange.stream_head:
                        pending.exchange.fail(BROKEN)

    def flush_audit(self) -> None:
        """Send the audit of what `repeats` has answered or refused."""
        records = self.repeats.take_audit() if self.repeats else []
        if records and self.outbox.size < _MAX_UNSENT_BYTES:
            partition = partition_of(self.name, self.planner.policy.partitions)
            for record in records:
                self.outbox.send(self.connection.topics.audit, partition, None, wire.encode(record))

    def has_workers(self) -> bool:
        """Whether every partition has a live worker."""
        return self.control.cluster.serving(time.time(), self.planner.policy.partitions)


def _replies_of(exchange: Exchange) -> list[WireReply]:
    return [reply for reply in exchange.replies if reply]
