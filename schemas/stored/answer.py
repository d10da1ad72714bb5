"""Finished work, as it is stored on `results` and turned into replies."""

from __future__ import annotations

from hashlib import sha256
from typing import Literal

import msgspec

from ..dialects.embedding import Embedding, Vector
from ..errors import Fault
from ..events.wire import WireReply
from ..planning.embeddings import render_vectors

STREAM = "text/event-stream"
Form = Literal["json", "text", "vector", "none"]


class Answer(msgspec.Struct, omit_defaults=True, gc=False):
    v: Literal[1]
    form: Form
    http_status: int = 200
    body: bytes = b""
    content_type: str = ""
    encoding: str | None = None  # `base64`, for text that stands for other bytes.
    headers: dict[str, str] | None = None  # For the caller's response.
    error: Fault | None = None
    route: str = ""
    model: str = ""  # The one that answered, which after a fallback is not the one asked for.
    reported_model: str = ""  # The provider's own name for it, with a vector.
    attempt: str = ""
    provider_request_id: str = ""
    tokens_in: int = 0
    tokens_out: int = 0
    usd: float = 0
    reusable: bool = False  # Complete, valid, and from the model that was asked for.
    key: str = ""
    flight: str = ""
    fingerprint: str = ""
    tenant: str = ""
    at: float = 0
    until: float = 0  # It may be served from the cache up to this time.
    partition: int = -1
    first: int = -1  # The offset of the request that began the flight.
    # Requests with this key before this offset arrived in time to join the flight. If they are
    # read again after a crash, this is their answer, whether or not it may be cached.
    joinable_before: int = msgspec.field(default=0, name="through")
    pinned: bool = False  # A promise depends on it, so it is never evicted or purged early.

    @property
    def digest(self) -> str:
        return sha256(self.body).hexdigest()

    def fresh(self, now: float, ttl_s: float) -> bool:
        return now < self.until and now - self.at < ttl_s

    def content(self, shape: str, endpoint: object) -> bytes:
        """The bytes that a caller gets."""
        if self.form != "vector":
            return self.body
        assert isinstance(endpoint, Embedding)
        vector = Vector(self.body, self.tokens_in, self.reported_model)
        return render_vectors(endpoint, shape, [vector])

    def reply(self, served: str, shape: str, endpoint: object, sent: int = 0) -> WireReply:
        """An unaddressed reply. `sent` bytes of a stream have gone ahead as parts."""
        reply = WireReply(
            v=1,
            id="",
            caller="",
            status=self.error.status if self.error else "ok",
            served=served,
            fingerprint=self.fingerprint or None,
            flight=self.flight,
            route=self.route or None,
            http_status=self.http_status,
            error=self.error,
            answered_at=self.at,
            reusable_until=self.until or None,
            tokens=(self.tokens_in, self.tokens_out),
            usd=self.usd or None,
            attempt=self.attempt or None,
            provider_request_id=self.provider_request_id or None,
        )
        if self.headers:
            reply.headers = self.headers
        if self.form == "text":
            reply.content_type, reply.encoding = self.content_type, self.encoding
            reply.at, reply.text = sent, self.body[sent:].decode()
        elif self.body:
            reply.body = msgspec.Raw(self.content(shape, endpoint))
        return reply


def failed(error: Fault) -> Answer:
    return Answer(v=1, form="none", http_status=error.http_status, error=error)


def from_reply(reply: WireReply) -> Answer:
    """The answer that a whole, final reply carries."""
    content = reply.content
    tokens_in, tokens_out = reply.tokens or (0, 0)
    return Answer(
        v=1,
        form="text" if reply.text is not None else "json" if content else "none",
        http_status=reply.http_status or 200,
        body=content,
        content_type=reply.content_type or "",
        encoding=reply.encoding,
        headers=reply.headers or None,
        error=reply.error,
        route=reply.route or "",
        attempt=reply.attempt or "",
        provider_request_id=reply.provider_request_id or "",
        tokens_in=tokens_in,
        tokens_out=tokens_out,
        usd=reply.usd or 0,
        reusable=reply.error is None,
    )


write_answer = msgspec.msgpack.Encoder().encode
read_answer = msgspec.msgpack.Decoder(Answer).decode
