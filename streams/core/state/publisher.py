"""Everything that a partition writes, apart from its rows: replies, forwards, results, letters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Protocol

from ....schemas.events import wire
from ....schemas.events.records import CHILD_REPLY, FORWARDED
from ....schemas.events.topics import partition_of
from ....schemas.planning.plan import ResolvedOptions
from ....schemas.stored.answer import Answer
from ....schemas.stored.audit import AuditRecord, DeadLetter
from ....schemas.stored.blocks import Block
from ....schemas.stored.control import Purge, Replaced, key_of
from ....schemas.stored.results import Mark, Release, write_result
from .context import WorkerContext

# The FORWARDED header of a child that is sent again only in case it was lost.
PROBE = b"probe"
# More ids than this might not fit in a record beside the answer.
_IDS_PER_REPLY = 100
# Replies share their bytes if those are at least this long, and their copies would come to that.
_SHARED_BYTES = 2**12
_SHARED_TOTAL_BYTES = 2**16


class Addressee(Protocol):
    caller: str
    id: str
    resolved: ResolvedOptions
    transient: bool


class Publisher:
    """`encoded` is always what `wire.encode_unaddressed` gives."""

    def __init__(self, context: WorkerContext, partition: int) -> None:
        self._context, self._partition = context, partition
        self._send, self._topics = context.send, context.topics

    def reply(
        self,
        tenant: str,
        caller: str,
        request_id: str,
        encoded: list[bytes],
        *,
        also: list[str] | None = None,
        durably: bool = False,
        copies: int = 1,
        stream: str = "",
        transient: bool = False,
    ) -> None:
        """`copies` of it go out in all, to various callers. Those of one `stream` stay in order."""
        context, key = self._context, caller.encode()
        if caller.startswith(wire.TICKET):  # A child's reply goes to its ticket's partition.
            topic, partition = self._topics.requests, int(caller.split(":")[1])
            headers = ((CHILD_REPLY, tenant.encode()),)
        elif tenant in context.reply_partitions:
            (topic, partition), headers = self._place_of(tenant, caller, transient), ()
        else:
            return
        size = len(encoded[0])
        bulky = size >= _SHARED_BYTES and size * copies >= _SHARED_TOTAL_BYTES
        if (bulky or stream) and not durably and (share := context.send_shared):
            head = wire.address(request_id, caller, b"", also)
            return share(topic, partition, key, head, encoded, headers, bulky=bulky, stream=stream)
        send = context.send_durably if durably else self._send
        for each in encoded:
            send(topic, partition, key, wire.address(request_id, caller, each, also), None, headers)

    def reply_to_column(self, tenant: str, caller: str, reply: bytes) -> None:
        self._send(*self._place_of(tenant, caller, transient=True), caller.encode(), reply)

    def _place_of(self, tenant: str, caller: str, transient: bool) -> tuple[str, int]:
        if transient and (count := self._context.transient_partitions.get(tenant)):
            return self._topics.transient(tenant), partition_of(caller, count)
        count = self._context.reply_partitions[tenant]
        return self._topics.replies(tenant), partition_of(caller, count)

    def reply_all(
        self, waiters: Sequence[Addressee], encoded: list[bytes], *, stream: str = ""
    ) -> None:
        """One reply for each waiter, or for each caller that takes many ids at once."""
        if len(waiters) == 1:  # As most are, and once for each part of a stream.
            (each,) = waiters
            tenant, transient = each.resolved.tenant, each.transient
            return self.reply(
                tenant, each.caller, each.id, encoded, stream=stream, transient=transient
            )
        groups: dict[tuple[str, str, bool], list[str]] = {}
        alone: list[Addressee] = []
        for each in waiters:
            if each.resolved.options.grouped:
                name = each.resolved.tenant, each.caller, each.transient
                groups.setdefault(name, []).append(each.id)
            else:
                alone.append(each)
        reply = partial(self.reply, copies=len(alone) + len(groups), stream=stream)
        for each in alone:
            reply(each.resolved.tenant, each.caller, each.id, encoded, transient=each.transient)
        for (tenant, caller, transient), ids in groups.items():
            pending = iter(ids)
            for first in pending:
                also = list(islice(pending, _IDS_PER_REPLY))
                reply(tenant, caller, first, encoded, also=also, transient=transient)

    def forward(
        self, partition: int, key: str, event: bytes, timestamp_ms: int, *, as_probe: bool = False
    ) -> None:
        """Send an event to be served where it lands. Its deadline counts from its timestamp."""
        headers = ((FORWARDED, PROBE if as_probe else b""),)
        self._send(self._topics.requests, partition, key.encode(), event, timestamp_ms, headers)

    def store_answer(self, answer: Answer, *, kept: bool) -> None:
        answer.partition = self._partition
        value = write_result(answer)
        topic = self._topics.kept if kept else self._topics.results
        send = self._context.send_durably if answer.pinned else self._send
        send(topic, self._partition, answer.flight.encode(), value)
        self._context.store.add_answer(answer, value, kept=kept)

    def store_block(self, block: Block, *, kept: bool, leased: bool) -> None:
        """`leased`: a new owner must have it before it hears of the release, on `results`."""
        block.common.partition = self._partition
        name, value = block.common.flight.encode(), write_result(block)
        if kept:
            self._send(self._topics.kept, self._partition, name, value)
        if leased or not kept:
            self._send(self._topics.results, self._partition, name, value)
        self._context.store.add_block(block, kept=kept)

    def retire(self, tenant: str, model: str, *, at: float) -> None:
        """Withdraw a model's answers up to this time: here at once, and then everywhere."""
        purge = Purge(at=at, tenant=tenant, model=model)
        self._context.store.purge(purge)
        self._send(self._topics.control, 0, key_of(purge), wire.encode(purge))

    def store_mark(self, mark: Mark) -> None:
        """Not durably, since losing a mark only lets a redelivery through."""
        mark.partition = self._partition
        value = write_result(mark)
        self._send(self._topics.kept, self._partition, mark.key.encode(), value)
        self._context.store.add_mark(mark, value)

    def release(self, key: str, flight: str, lease_until: float) -> None:
        """Tell the partition's new owner not to wait for this flight."""
        release = Release(
            v=1,
            form="released",
            key=key,
            flight=flight,
            lease_until=lease_until,
            partition=self._partition,
        )
        self._send(self._topics.results, self._partition, flight.encode(), write_result(release))

    def replaced(self, fingerprint: str) -> None:
        """Tell the gateways to drop their copies of an answer."""
        message = Replaced(fingerprint=fingerprint)
        self._send(self._topics.control, 0, key_of(message), wire.encode(message))

    def dead_letter(self, letter: DeadLetter) -> None:
        letter.partition = self._partition
        # A webhook's sender was told 202, and this may be all that is left of its delivery.
        is_promised = letter.kind in ("webhook", "callback", "pipeline")
        send = self._context.send_durably if is_promised else self._send
        send(self._topics.dead_letters, 0, letter.tenant.encode(), wire.encode(letter))

    def audit(self, record: AuditRecord) -> None:
        self._context.observe(record)
        key = record.fingerprint.encode() or None
        self._send(self._topics.audit, self._partition, key, wire.encode(record))
