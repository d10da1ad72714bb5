"""What is remembered of deliveries, and the place that it gives each among its entity's.

A delivery is given its order when it is first read, and keeps it however often it is read or sent
again. That is its offset, unless Kafka has lost records and used their offsets again. An order is
changed only if it puts the delivery behind an event that was surely sent before it.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from ....schemas.bodies.fingerprint import digest
from ....schemas.events.public import Source
from ....schemas.settings.fields import DAY_S
from ....schemas.settings.sources import EventSource, Webhook
from ....schemas.stored.results import Mark
from ..flights.flight import Waiter
from ..state.partition_state import PartitionState

# Schemes whose senders may send identical bytes for two different events.
_MAY_REPEAT_BYTES = ("hmac", "token", "zendesk")
# A pipeline repeats only the records that it was sending when it stopped.
_PIPELINE_RECEIPT_DAYS = 4
_MAX_SKEW_S = 5  # Between the clocks of two gateways.


class Place(NamedTuple):
    """Where an event stands among those of its entity."""

    version: float | None
    order: int

    def precedes(self, other: Place) -> bool:
        if self.version is None or other.version is None:
            return self.order < other.order
        return self < other


class Receipt(msgspec.Struct, array_like=True):
    """The mark of one delivery."""

    place: Place
    record: str  # The record that first brought this event. Any other is a redelivery.
    # It was received by release 0.1, which named its child request and callback in other ways.
    from_v1: bool = False


class Latest(msgspec.Struct, array_like=True):
    """The mark of an entity's latest event."""

    receipt: Receipt
    digest: str | None
    offset: int
    sent_at: float

    def follows(self, request: Waiter, in_order: bool) -> bool:
        """Whether a delivery that has no receipt was nonetheless sent before this one."""
        if in_order:  # It is being read again, and Kafka has lost its receipt.
            return request.offset < self.offset and request.sent_at < self.sent_at
        return request.sent_at <= self.sent_at

    def surely_precedes(self, request: Waiter) -> bool:
        """Whether this event was sent before that delivery.

        Kafka may have lost this one, and given a later delivery a lower offset. Only the clocks
        can then tell, so they must differ by more than their skew.
        """
        margin_s = 0 if request.offset > self.offset else _MAX_SKEW_S
        return request.sent_at > self.sent_at + margin_s


class Asked(msgspec.Struct, array_like=True):
    """The mark of the last event that an entity was asked for."""

    place: Place
    finished_by: str = ""  # The record whose result has been delivered.
    # The rest is for pipelines.
    deleted: int = -1  # The order of its last tombstone.
    fingerprint: str = ""  # Of its last request that was answered.
    output: str = ""  # The JSON that the answer came to.


_read_receipt = msgspec.json.Decoder(Receipt).decode
_read_latest = msgspec.json.Decoder(Latest).decode
_read_asked = msgspec.json.Decoder(Asked | float | None).decode


def repeats_bytes(hook: EventSource, source: Source) -> bool:
    """Whether this delivery may be a new event, even if its bytes have been seen before."""
    may_repeat = isinstance(hook, Webhook) and hook.scheme in _MAY_REPEAT_BYTES
    return may_repeat and bool(source.digest and source.entity)


class Marks:
    """Any method that reads may raise IndexLost. None has written anything by then."""

    def __init__(self, state: PartitionState) -> None:
        self._state, self._store = state, state.context.store

    def receive(
        self,
        hook: EventSource,
        request: Waiter,
        *,
        record: str,
        rivals: list[Place],
        in_order: bool,
        now: float,
    ) -> Receipt:
        """The delivery's receipt, which is made now unless it or its original already has one.

        `rivals` are its entity's known events. `in_order`: no later record was read before it.
        """
        source = request.resolved.options.source
        assert source is not None
        key = v1_key = digest("received", hook.tenant, source.name, source.identity)
        if repeats := repeats_bytes(hook, source):
            name = record if request.id == source.digest else request.id  # If it has an id.
            key = digest("received", hook.tenant, source.name, name, "again")
        latest_key = digest("latest", request.resolved.ticket)
        mark = self._find(key, now)
        latest_mark = self._find(latest_key, now) if source.entity else None
        latest = _read_latest(latest_mark.body) if latest_mark else None
        latest_order = latest.receipt.place.order if latest else -1
        highest = max([latest_order, *(each.order for each in rivals)])

        # A mark of release 0.1 has no body, and holds the offset of the original.
        old = self._find(v1_key, now) if repeats and not mark else mark
        if old and not old.body:
            same_record = old.rank == request.offset and request.sent_at <= old.at + 1
            if same_record or not repeats or old.rank >= highest:
                place = Place(source.version, old.rank)
                return Receipt(place, record if same_record else "", from_v1=True)

        receipt = _read_receipt(mark.body) if mark else None
        is_behind = receipt and receipt.record == record and receipt.place.order < latest_order
        if is_behind and in_order and latest and latest.surely_precedes(request):
            receipt = None  # A replaced worker wrote it, knowing nothing of the latest event.
        if receipt is None:
            # A mark from before a loss may have had a successor, which is gone.
            is_sure = latest_mark and latest_mark.at >= self._state.position.marks_since
            is_latest = latest and latest.digest == source.digest and latest_order == highest
            if repeats and latest and is_sure and is_latest:
                receipt = latest.receipt
            elif latest and latest.follows(request, in_order):
                order = min(request.offset, latest_order - 1)
                receipt = Receipt(Place(source.version, order), record)
            else:
                order = max(request.offset, highest + 1)
                receipt = Receipt(Place(source.version, order), record)
            self._write(key, receipt, hook, now)
        # Also when it is read again, since a crash may have come between the two writes.
        if source.entity and receipt.place.order > latest_order:
            latest = Latest(
                receipt=receipt,
                digest=source.digest,
                offset=request.offset,
                sent_at=request.sent_at,
            )
            self._write(latest_key, latest, hook, now, rank=receipt.place.order)
        return receipt

    def asked(self, entity: str) -> Asked | None:
        if (mark := self._store.find_mark(entity)) is None:
            return None
        if isinstance(body := _read_asked(mark.body), Asked):
            return body
        return Asked(Place(version=body, order=mark.v1_order))

    def note_asked(self, entity: str, asked: Asked, hook: EventSource, now: float) -> None:
        self._write(entity, asked, hook, now)

    def is_finished(self, entity: str, receipt: Receipt, now: float) -> bool:
        """For an event that is kept, and so cannot be told from its entity's last one."""
        return self._find(digest("finished", entity, receipt.record), now) is not None

    def note_finished(self, entity: str, receipt: Receipt, hook: EventSource, now: float) -> None:
        self._write(digest("finished", entity, receipt.record), receipt, hook, now)

    def _find(self, key: str, now: float) -> Mark | None:
        mark = self._store.find_mark(key)
        return mark if mark and now < mark.until else None

    def _write(
        self, key: str, body: msgspec.Struct, hook: EventSource, now: float, rank: int = -1
    ) -> None:
        days = hook.remember_days
        if not isinstance(hook, Webhook) and isinstance(body, Receipt):
            days = min(days, _PIPELINE_RECEIPT_DAYS)
        mark = Mark(
            v=1,
            form="mark",
            body=msgspec.json.encode(body),
            key=key,
            tenant=hook.tenant,
            at=now,
            until=now + days * DAY_S,
            rank=rank,
            pinned=True,
        )
        self._state.publisher.store_mark(mark)
