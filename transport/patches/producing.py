"""Writing batches to their partitions' leaders, each once and in order."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import errors
from aiokafka.record import default_records

from ...schemas.events.records import PIECE_BYTES
from . import asking
from .asking import COUNT, NO_LEADER, RETRY_S, Place
from .packing import Codec, pack

_default_records: Any = default_records
_errors: Any = errors
_API, _VERSION = 0, 7
_ALL_REPLICAS = -1
# No transaction, whose acknowledgements to wait for, and for how many milliseconds.
_OPTIONS = struct.pack(">hhi", -1, _ALL_REPLICAS, 15_000)
_BATCH = struct.Struct(">ii")  # Partition and size.
_OUTCOME = struct.Struct(">ihq")  # Partition, error and the batch's first offset.
_WRITTEN = (0, errors.DuplicateSequenceNumber.errno)
_NO_SUCH_CODEC = (76, 43)  # UNSUPPORTED_COMPRESSION_TYPE, and UNSUPPORTED_FOR_MESSAGE_FORMAT.
_SEQUENCES = 2**31


@dataclass(slots=True)
class Batch:
    """Records for one partition."""

    # Takes a record's index, timestamp, key, value and headers. Gives None once the batch is full.
    append: Callable[[int, int, bytes | None, bytes | None, list[tuple[str, bytes]]], object]
    build: Callable[[], bytes]
    codec: Codec
    count: int = 0


class Producer:
    """Numbers its batches, so that Kafka drops one that is sent twice. One `write` at a time."""

    def __init__(self, started: Any) -> None:
        """`started` is an idempotent aiokafka producer. It gives its id and its connections."""
        self.started, self._client = started, started.client
        self._id = started._txn_manager.producer_id, started._txn_manager.producer_epoch
        self._sequences: dict[Place, int] = {}
        self._may_compress = True

    def new_batch(self, place: Place, codec: Codec) -> Batch:
        sequence = self._sequences.get(place, 0)
        made = _default_records.DefaultRecordBatchBuilder(2, 0, 0, *self._id, sequence, PIECE_BYTES)
        return Batch(made.append, made.build, codec)

    async def write(
        self, batches: Mapping[Place, Batch], on_written: Callable[[Place, int], None]
    ) -> None:
        """`on_written` is told each batch's first offset.

        It retries for as long as that may help. After any KafkaError, use a new producer.
        """
        unwritten: dict[Place, tuple[bytes, Codec]] = {}
        for place, batch in batches.items():
            unwritten[place] = batch.build(), batch.codec
            self._sequences[place] = (self._sequences.get(place, 0) + batch.count) % _SEQUENCES
        while unwritten:
            by_leader: dict[int, list[Place]] = {}
            for place in unwritten:
                by_leader.setdefault(asking.leader_of(self._client, place), []).append(place)
            leaderless = by_leader.pop(NO_LEADER, [])
            sends = [self._send(node, places, unwritten) for node, places in by_leader.items()]
            # A task for each would add to the delay of every request on a one-node broker.
            answers = [await sends[0]] if len(sends) == 1 else await asyncio.gather(*sends)
            refusals: dict[int, str] = {}
            for place, code, offset in (outcome for answer in answers for outcome in answer):
                if code in _WRITTEN:
                    del unwritten[place]
                    on_written(place, offset)
                else:
                    refusals[code] = place[0]
            if refusals:
                self._check_refusals(refusals)
            if unwritten:
                await self._find_leaders({topic for topic, _ in leaderless})

    def _check_refusals(self, topics: Mapping[int, str]) -> None:
        """Raises KafkaError unless another try may pass. Some managed services take no zstd."""
        compressed = self._may_compress
        for code, topic in topics.items():
            if code in _NO_SUCH_CODEC and compressed:
                self._may_compress = False
            elif _errors.for_code(code).retriable:
                asking.warn_of_refusal(topic, code)
            else:
                raise _errors.for_code(code)(topic)

    async def _find_leaders(self, topics: set[str]) -> None:
        known = self._client.cluster.partitions_for_topic
        if unknown := [topic for topic in topics if known(topic) is None]:
            await self._client._wait_on_metadata(unknown[0])
        else:
            # Another try at a frozen broker that no longer leads would take a whole timeout.
            await asyncio.gather(self._client.force_metadata_update(), asyncio.sleep(RETRY_S))

    async def _send(
        self, node: int, places: list[Place], batches: Mapping[Place, tuple[bytes, Codec]]
    ) -> list[tuple[Place, int, int]]:
        """Each place with its error code and offset. None at all if the broker did not answer."""
        try:
            connection = await asking.connection_to(self._client, node)
            # Only now, or each retry in an outage would compress them all for nothing.
            entries = [self._entry(place, *batches[place]) for place in places]
            version = min(_VERSION, asking.highest_version(connection, _API))
            parts = [_OPTIONS, *asking.by_topic(entries)]
            answer = await asking.ask(connection, api=_API, version=version, parts=parts)
        except errors.KafkaError:
            return []
        return list(_outcomes(answer, version))

    def _entry(self, place: Place, plain: bytes, codec: Codec) -> tuple[str, tuple[bytes, bytes]]:
        topic, partition = place
        batch = pack(plain, codec) if self._may_compress else plain
        return topic, (_BATCH.pack(partition, len(batch)), batch)


def _outcomes(answer: bytes, version: int) -> Iterator[tuple[Place, int, int]]:
    # Each is followed by the time of its write and, from version 5, its log's first offset.
    step = _OUTCOME.size + (16 if version >= 5 else 8)
    at = 8
    for _ in range(COUNT.unpack_from(answer, 4)[0]):
        topic, count, at = asking.read_name(answer, at)
        for _ in range(count):
            partition, code, offset = _OUTCOME.unpack_from(answer, at)
            yield (topic, partition), code, offset
            at += step
