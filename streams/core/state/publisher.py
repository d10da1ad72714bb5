"""What a partition sends: replies, forwards, results and dead letters."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from ....schemas.events import wire
from ....schemas.events.records import CHILD_REPLY, FORWARDED
from ....schemas.events.topics import partition_of
from ....schemas.events.wire import TICKET
from ....schemas.stored.answer import Answer, write_answer
from ....schemas.stored.audit import DeadLetter
from ....schemas.stored.control import Replaced, key_of
from ..context import WorkerContext
from ..flights.flight import KEEPER, Waiter

_FORWARDED = ((FORWARDED, b""),)
# More ids than this might not fit in a record beside the answer.
_GROUP = 100
# Replies share a tail of at least this size, if their copies would come to at least that.
_SHARED_TAIL_BYTES = 2**12
_SHARED_TOTAL_BYTES = 2**16


class Post:
    def __init__(self, world: WorkerContext, partition: int) -> None:
        self._world, self._partition = world, partition
        self._send, self._topics = world.send, world.topics
        self._reply_topics = {name: world.topics.replies(name) for name in world.reply_partitions}

    def reply(
        self,
        tenant: str,
        caller: str,
        id: str,
        tails: list[bytes],
        also: list[str] | None = None,
        durably: bool = False,
        copies: int = 1,
        stream: str = "",
    ) -> None:
        """`copies` of the tails go out in all. Replies with one `stream` stay in order."""
        key = caller.encode()
        if caller.startswith(TICKET):
            topic, partition = self._topics.requests, int(caller.split(":")[1])
            headers = ((CHILD_REPLY, tenant.encode()),)
        elif caller != KEEPER and (topic := self._reply_topics.get(tenant)):
            partition, headers = partition_of(caller, self._world.reply_partitions[tenant]), ()
        else:
            return
        size = len(tails[0])
        bulky = size >= _SHARED_TAIL_BYTES and size * copies >= _SHARED_TOTAL_BYTES
        if (bulky or stream) and not durably and (share := self._world.send_shared):
            head = wire.address(id, caller, b"", also)
            return share(topic, partition, key, head, tails, headers, bulky=bulky, stream=stream)
        send = self._world.send_durably if durably else self._send
        for tail in tails:
            send(topic, partition, key, wire.address(id, caller, tail, also), None, headers)

    def reply_all(self, waiters: Iterable[Waiter], tails: list[bytes], stream: str = "") -> None:
        """One reply for each waiter, or for each caller that takes many ids at once."""
        groups: dict[tuple[str, str], list[str]] = {}
        alone: list[Waiter] = []
        for waiter in waiters:
            if waiter.resolved.options.grouped:
                groups.setdefault((waiter.resolved.tenant, waiter.caller), []).append(waiter.id)
            else:
                alone.append(waiter)
        copies = len(alone) + len(groups)
        for each in alone:
            self.reply(
                each.resolved.tenant, each.caller, each.id, tails, copies=copies, stream=stream
            )
        for (tenant, caller), ids in groups.items():
            pending = iter(ids)
            for first in pending:
                also = list(islice(pending, _GROUP))
                self.reply(tenant, caller, first, tails, also, copies=copies, stream=stream)

    def forward(self, partition: int, key: str, event: bytes, timestamp_ms: int) -> None:
        """Send an event to be served where it lands. Its deadline counts from its timestamp."""
        self._send(self._topics.requests, partition, key.encode(), event, timestamp_ms, _FORWARDED)

    def store(self, answer: Answer, kept: bool) -> None:
        answer.partition = self._partition
        value = write_answer(answer)
        topic = self._topics.kept if kept else self._topics.results
        # Losing a mark only lets a redelivery through.
        send = self._world.send_durably if answer.pinned and answer.form != "mark" else self._send
        send(topic, self._partition, (answer.flight or answer.key).encode(), value)
        if answer.form != "released":
            self._world.answers.add(answer, value, kept)

    def replaced(self, fingerprint: str) -> None:
        message = Replaced(fingerprint=fingerprint)
        self._send(self._topics.control, 0, key_of(message), wire.encode(message))

    def dead_letter(self, letter: DeadLetter) -> None:
        letter.partition = self._partition
        # A webhook's sender was told 202, and this may be all that is left of its delivery.
        send = self._world.send_durably if letter.kind in ("webhook", "callback") else self._send
        send(self._topics.dead_letters, 0, letter.tenant.encode(), wire.encode(letter))
