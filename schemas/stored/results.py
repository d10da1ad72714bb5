"""The four kinds of record on `results` and `results.kept`, told apart by their `form`."""

from __future__ import annotations

from typing import Literal

import msgspec

from .answer import Answer, read_answer
from .blocks import Block


class Mark(msgspec.Struct, omit_defaults=True, gc=False, kw_only=True):
    """Something that is remembered of webhook deliveries."""

    v: Literal[1]
    form: Literal["mark"]
    body: bytes = b""
    key: str
    tenant: str
    at: float
    until: float
    partition: int = -1
    # A mark never replaces one of a higher rank. Release 0.1 kept a delivery's offset here.
    rank: int = msgspec.field(default=-1, name="first")
    v1_order: int = msgspec.field(default=0, name="through")  # Of an entity's last event.
    pinned: bool  # Always true: a mark is never evicted or purged.


class Release(msgspec.Struct, omit_defaults=True, gc=False, kw_only=True):
    """A former owner has given up a flight, so the new one need not wait for its lease to end."""

    v: Literal[1]
    form: Literal["released"]
    key: str
    flight: str
    lease_until: float = msgspec.field(default=0, name="until")
    partition: int = -1


class _Kind(msgspec.Struct, gc=False):
    v: Literal[1]
    form: str


Result = Answer | Block | Mark | Release
write_result = msgspec.msgpack.Encoder().encode
_read_kind = msgspec.msgpack.Decoder(_Kind).decode
_read_block = msgspec.msgpack.Decoder(Block).decode
_read_mark = msgspec.msgpack.Decoder(Mark).decode
_read_release = msgspec.msgpack.Decoder(Release).decode


def read_result(value: bytes) -> Result:
    """Raises msgspec.DecodeError, as it does for a record from a newer release."""
    match _read_kind(value).form:
        case "block":
            return _read_block(value)
        case "mark":
            return _read_mark(value)
        case "released":
            return _read_release(value)
        case _:
            return read_answer(value)
