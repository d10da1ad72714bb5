"""One question to a broker, as bytes, on a connection that aiokafka has opened and logged in.

Carpool encodes its own writes and fetches. They are nearly all of its traffic, and aiokafka's
general encoder and background tasks cost each more than a whole request does otherwise.
"""

from __future__ import annotations

import asyncio
import struct
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import structlog
from aiokafka import TopicPartition, conn, errors
from aiokafka.errors import CorrelationIdError, KafkaConnectionError, NodeNotReadyError

log = structlog.get_logger()

_conn: Any = conn
_errors: Any = errors
Place = tuple[str, int]  # Topic and partition.
RETRY_S = 0.1
NO_LEADER = -1
_HEAD = struct.Struct(">ihhi")  # Size, API, version, and the question's number.
_CLIENT_ID = b"\0\7carpool"
COUNT = struct.Struct(">i")


async def connection_to(client: Any, node: int) -> Any:
    """Raises KafkaError."""
    if (connection := await client._get_conn(node)) is None:
        raise NodeNotReadyError(node)
    return connection


def highest_version(connection: Any, api: int) -> int:
    return connection._versions[api][1]


async def ask(connection: Any, *, api: int, version: int, parts: Sequence[bytes]) -> bytes:
    """The answer, whose own fields begin at its fifth byte. Raises KafkaError."""
    writer, loop = connection._writer, asyncio.get_running_loop()
    if writer is None or writer.is_closing():
        connection.close(_conn.CloseReason.CONNECTION_BROKEN)
        raise KafkaConnectionError(f"The connection to {connection.host} is closed")
    size = _HEAD.size - 4 + len(_CLIENT_ID) + sum(map(len, parts))
    head = _HEAD.pack(size, api, version, connection._next_correlation_id())
    answered: asyncio.Future[bytes] = loop.create_future()
    writer.write(b"".join([head, _CLIENT_ID, *parts]))
    connection._requests.append((None, None, answered))  # With no number, it is not decoded.
    too_late = _conn.CloseReason.CONNECTION_TIMEOUT
    timer = loop.call_later(connection._request_timeout, connection.close, too_late)
    try:
        answer = await answered
    finally:
        timer.cancel()
    if answer[:4] != head[-4:]:
        connection.close(_conn.CloseReason.OUT_OF_SYNC)
        raise CorrelationIdError("Kafka answered another question")
    return answer


def warn_of_refusal(topic: str, code: int) -> None:
    """For one that will be retried. A change of leader is routine, and goes unsaid."""
    if not _errors.for_code(code).invalid_metadata:
        _warn_once(topic, code, minute=time.monotonic() // 60)


@lru_cache(maxsize=256)
def _warn_once(topic: str, code: int, *, minute: float) -> None:
    error = _errors.for_code(code).__name__
    log.warning("Kafka refuses a partition for now; retrying", topic=topic, error=error, code=code)


def leader_of(client: Any, place: Place) -> int:
    leader = client.cluster.leader_for_partition(TopicPartition(*place))
    return NO_LEADER if leader is None else leader


@lru_cache(maxsize=4096)
def write_name(topic: str) -> bytes:
    return len(name := topic.encode()).to_bytes(2) + name


def read_name(answer: bytes, at: int) -> tuple[str, int, int]:
    """A topic's name, how many of its partitions follow, and where the first begins."""
    end = at + 2 + int.from_bytes(answer[at : at + 2])
    return answer[at + 2 : end].decode(), COUNT.unpack_from(answer, end)[0], end + 4


def by_topic(entries: Sequence[tuple[str, Sequence[bytes]]]) -> list[bytes]:
    """Partitions' entries, each a topic and some bytes, as Kafka lists them under their topics."""
    grouped: dict[str, list[Sequence[bytes]]] = {}
    for topic, entry in entries:
        grouped.setdefault(topic, []).append(entry)
    parts = [COUNT.pack(len(grouped))]
    for topic, own in grouped.items():
        parts += write_name(topic), COUNT.pack(len(own))
        for entry in own:
            parts += entry
    return parts
