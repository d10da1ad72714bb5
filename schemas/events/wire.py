"""The events of `public.py` as bytes, read and written with msgspec on the hot path."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw

from ..bodies.lenient import JSON_TYPE, UNREADABLE
from ..bodies.transcript import Transcript
from ..errors import Fault, Refusal
from . import skimming
from .public import MAX_NAME_CHARS

# JSON escaping can make text six times as long, and a part must still fit in one record.
PART_BYTES = 150_000
WHOLE_BYTES = 850_000
NO_BODY = Raw(b"null")
# A ticket is the caller of its children: `carpool:<partition>:<key>`.
TICKET = "carpool:"
_JOB_ASKING_S = 30

encode = msgspec.json.Encoder().encode
read_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_name = msgspec.json.Decoder(
    Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
    | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
).decode
_moment = msgspec.json.Decoder(Annotated[datetime, Meta(tz=True)]).decode
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")

# Id, caller, options, body, deadline, traceparent. A plain tuple: one is made for every request.
Event = tuple[str, str, bytes, bytes, float | None, str]


def read_event(value: bytes) -> Event:
    """Split a request into what is its own and what its duplicates have in common."""
    field = "The event is not a JSON object in UTF-8"
    try:
        if len(value) > skimming.MAX_OPTIONS_BYTES:
            skimming.check_options(value)
        fields = read_fields(value)
        field = "id"
        request_id = str(_name(fields.pop("id", NO_BODY)))
        field = "caller"
        caller = str(_name(fields.pop("caller", NO_BODY)))
        deadline, trace = None, ""
        if "deadline" in fields:
            field = "deadline"
            moment = fields.pop("deadline")
            deadline = None if moment == NO_BODY else _moment(moment).timestamp()
        if "traceparent" in fields:
            trace = valid_trace(bytes(fields.pop("traceparent"))[1:-1].decode())
    except (*UNREADABLE, OverflowError) as error:
        raise Refusal("invalid_request", f"{field}: {error}") from None
    body = bytes(fields.pop("body", NO_BODY))
    options = encode(fields)
    if b"null" in options:  # Many encoders write an absent field so.
        options = encode({name: given for name, given in fields.items() if given != NO_BODY})
    return request_id, caller, options, body, deadline, trace


def valid_trace(traceparent: str) -> str:
    """Trace context says to ignore a malformed header, not to fail the request."""
    return traceparent if _TRACEPARENT.fullmatch(traceparent) else ""


def sender_of(value: bytes) -> tuple[str, str, str]:
    """The tenant, caller and id of an event that was refused, as far as they can be read."""
    found = {"tenant": "default", "caller": "", "id": ""}
    # Unlike msgspec, json reads past NaN and half an emoji, which common encoders do write.
    with suppress(ValueError, RecursionError):
        text = skimming.shortened(value).decode(errors="surrogateescape")
        event = json.loads(text, parse_int=str)
        for name, given in cast(dict[str, Any], event).items() if isinstance(event, dict) else ():
            if name in found and given is not None:
                found[name] = ""
                with suppress(*UNREADABLE):
                    found[name] = str(_name(json.dumps(given)))
    return found["tenant"], found["caller"], found["id"]


def write_options(options: Mapping[str, Any]) -> bytes:
    """Options as the JSON that the planner takes. Those that are None are left out."""
    return encode({"v": 1} | {name: value for name, value in options.items() if value is not None})


def cancel_options(tenant: str) -> bytes:
    """For an event that withdraws its caller's request with the same id."""
    return write_options({"kind": "cancel", "tenant": tenant})


def job_options(*, kind: str, tenant: str, job: str) -> bytes:
    """For an event that polls or cancels a job."""
    return write_options({"kind": kind, "tenant": tenant, "job": job, "timeout_s": _JOB_ASKING_S})


def change_options(options: bytes, **changes: Any) -> bytes:
    return write_options(read_fields(options) | changes)


def write_event(
    request_id: str, caller: str, options: bytes, body: bytes, trace: str = ""
) -> bytes:
    """The body must be known to be one JSON value, or it could add fields of its own."""
    own = {"id": request_id, "caller": caller} | ({"traceparent": trace} if trace else {})
    return b'%b,%b,"body":%b}' % (encode(own)[:-1], options[1:-1], body)


class WireReply(msgspec.Struct, omit_defaults=True, gc=False):
    """`public.Reply`, with the body left as bytes and no checks beyond the types.

    `Reply` and `Error` are the definitions. A test holds this and `Fault` to them.
    """

    v: int
    id: str
    caller: str
    status: str
    served: str | None = None
    fingerprint: str | None = None
    flight: str | None = None
    route: str | None = None
    unshared: str | None = None
    http_status: int | None = None
    error: Fault | None = None
    answered_at: float | None = None
    reusable_until: float | None = None
    tokens: tuple[int, int] | None = None
    usd: float | None = None
    also: list[str] = []
    source: dict[str, Any] | None = None
    content_type: str | None = None
    encoding: str | None = None
    headers: dict[str, str] = {}
    provider_request_id: str | None = None
    attempt: str | None = None
    at: int = 0
    text: str | None = None
    body: Raw = NO_BODY

    @property
    def content(self) -> bytes:
        """The body or text, as the provider sent it."""
        if self.text is not None:
            return self.text.encode()
        return b"" if self.body == NO_BODY else bytes(self.body)


read_reply = msgspec.json.Decoder(WireReply).decode
_BLANK_HEAD = len(b'{"v":1,"id":"","caller":""')


def failure(error: Fault, fingerprint: str | None = None) -> WireReply:
    """An unaddressed reply that carries one of Carpool's own errors."""
    status, http_status = error.status, error.http_status
    return WireReply(
        v=1,
        id="",
        caller="",
        status=status,
        served=None,
        fingerprint=fingerprint,
        http_status=http_status,
        error=error,
    )


def encode_unaddressed(reply: WireReply) -> list[bytes]:
    """Encode an unaddressed reply once for all its callers: one record, or parts if it is large."""
    if len(reply.text or reply.body) <= WHOLE_BYTES:
        whole = encode(reply)
        if len(whole) <= WHOLE_BYTES:
            return [whole[_BLANK_HEAD:]]
    attempt = reply.attempt or reply.flight
    records: list[bytes] = []
    at = reply.at
    # One part at a time, so that there is never more than one new copy of the answer.
    for chunk in _chunks(memoryview(reply.body if reply.text is None else reply.content)):
        part = WireReply(
            v=1, id="", caller="", status="part", attempt=attempt, at=at, text=str(chunk, "utf-8")
        )
        if not at:  # A stream's response headers are made from its first part.
            about = ("served", "route", "fingerprint", "flight", "unshared", "provider_request_id")
            about += ("encoding", "content_type") if reply.encoding else ()
            part = msgspec.structs.replace(part, **{k: getattr(reply, k) for k in about})
        records.append(encode(part)[_BLANK_HEAD:])
        at += len(chunk)
    content_type = reply.content_type or JSON_TYPE
    if reply.status != "part":
        last = msgspec.structs.replace(
            reply, attempt=attempt, at=at, text="", body=NO_BODY, content_type=content_type
        )
        records.append(encode(last)[_BLANK_HEAD:])
    return records


def _chunks(data: memoryview) -> Iterator[memoryview]:
    start = 0
    while start < len(data):
        end = start + PART_BYTES
        while end < len(data) and data[end] & 0xC0 == 0x80:  # Never cut inside a character.
            end -= 1
        yield data[start:end]
        start = end


def address(request_id: str, caller: str, tail: bytes, also: list[str] | None = None) -> bytes:
    """One caller's reply, from a record that `encode_unaddressed` made."""
    more = b',"also":' + encode(also) if also else b""
    return b'{"v":1,"id":%b,"caller":%b%b%b' % (encode(request_id), encode(caller), more, tail)


class Parts:
    """Joins the parts of one reply, dropping repeats, and never across two attempts."""

    __slots__ = ("_transcript", "attempt", "chunks", "size")

    def __init__(self, *, compress: bool = False) -> None:
        """`compress` suits a stream, which is long, repetitive and held until it ends."""
        self.attempt: str | None = None
        self.chunks: list[bytes] = []
        self._transcript = Transcript() if compress else None
        self.size = 0

    def follows(self, reply: WireReply) -> bool:
        return self.size == 0 or reply.attempt == self.attempt

    def add(self, reply: WireReply) -> bytes | None:
        """What the reply adds to the text so far, or None if something before it is missing."""
        if not self.follows(reply):
            if reply.at:
                return None
            self.chunks, self.size = [], 0
            self._transcript = None if self._transcript is None else Transcript()
        if reply.at > self.size:
            return None
        self.attempt = reply.attempt
        new = reply.content[self.size - reply.at :]
        if self._transcript is None:
            self.chunks.append(new)
        else:
            self._transcript.add(new)
        self.size += len(new)
        return new

    def whole(self, reply: WireReply) -> WireReply | None:
        """A final reply with all its text, or None if something is missing."""
        if not reply.at:
            return reply
        if self.add(reply) is None:
            return None
        content = b"".join(self.chunks) if self._transcript is None else self._transcript.read()
        if reply.content_type == JSON_TYPE:
            body = Raw(content)
            return msgspec.structs.replace(reply, at=0, body=body, text=None, content_type=None)
        return msgspec.structs.replace(reply, at=0, text=content.decode())
