"""The body of an event of the kind `event`, whose request is rendered by the worker that asks."""

from __future__ import annotations

from typing import Literal, cast

import msgspec

from ..bodies.lenient import UNREADABLE
from ..errors import Refusal
from ..events.records import Headers, Record


class Origin(msgspec.Struct, omit_defaults=True, gc=False, kw_only=True):
    """A record of a pipeline's source topic, apart from its value."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None = None
    headers: list[tuple[str, bytes | None]] = []

    @classmethod
    def of(cls, topic: str, record: Record) -> Origin:
        return cls(
            topic=topic,
            partition=record.partition,
            offset=record.offset,
            timestamp=record.timestamp,
            key=record.key,
            headers=list(record.headers),
        )

    @property
    def kafka_headers(self) -> Headers:
        return cast(Headers, self.headers)  # Carpool's own are never null, but Kafka takes that.

    def __str__(self) -> str:
        return f"Topic {self.topic}, partition {self.partition}, offset {self.offset}"


class Unread(msgspec.Struct, gc=False, kw_only=True):
    """A value that gave no event. It is kept whole, so that a redrive can read it again."""

    value: bytes
    why: str


class Carried(msgspec.Struct, omit_defaults=True, gc=False, kw_only=True):
    v: Literal[1]
    # JSON as text, since it may be of the sort that only a lenient reader takes.
    payload: str = ""
    variables: str = ""  # The others that the request's template reads.
    origin: Origin | None = None
    unread: Unread | None = None

    @property
    def is_tombstone(self) -> bool:
        return not self.payload and not self.unread


_decode = msgspec.json.Decoder(Carried).decode


def read_carried(body: bytes) -> Carried:
    try:
        return _decode(body)
    except UNREADABLE as error:
        raise Refusal("invalid_request", f"body: {error}") from None
