"""A pipeline's output record: the source's object, with the model's answer in one more field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import orjson

from ..bodies import fingerprint
from ..bodies.lenient import NOT_JSON, read_json
from ..dialects.generation import Generation
from ..errors import Refusal
from ..events.wire import WireReply, encode, read_fields
from ..planning import embeddings
from ..planning.plan import Plan
from ..planning.prompts import answer_text
from .carried import Origin
from .templates import as_json


class Output(NamedTuple):
    topic: str
    origin: Origin  # It has the key and headers.
    entity: str | None
    value: bytes | None  # None for a tombstone.


def result_of(plan: Plan, reply: WireReply, *, packed: bool) -> bytes:
    """The JSON for the field `into`. Raises Refusal unless the answer is complete."""
    if packed:
        return _numbers(embeddings.vector_of(reply).packed)
    if plan.embeds:
        try:
            vectors = [_numbers(each.packed) for each in embeddings.vectors_in(plan, reply.content)]
        except ValueError:
            raise Refusal.of(embeddings.UNMATCHED) from None
        return vectors[0] if len(vectors) == 1 else b"[%b]" % b",".join(vectors)
    if plan.passes_through or not isinstance(plan.target.endpoint, Generation):
        return _strict(reply.content)
    text = answer_text(plan, reply.content)
    contract = plan.target.generation.contract(fingerprint.parse(plan.body))
    return _strict(text.encode()) if contract.json or contract.schema else encode(text)


def _numbers(packed: bytes) -> bytes:
    import numpy  # Slow to load, and only workers with such a pipeline need it.

    # As float32, which takes half the digits that the same number does as a Python float.
    return orjson.dumps(numpy.frombuffer(packed, "<f4"), option=orjson.OPT_SERIALIZE_NUMPY)


def _strict(answer: bytes) -> bytes:
    try:
        return as_json(read_json(answer)).encode()
    except NOT_JSON:
        raise Refusal("bad_answer", "The answer is not JSON") from None


def with_fields(payload: str, added: Mapping[str, bytes]) -> bytes:
    """The payload's object with these fields of JSON. What is no object becomes its `value`."""
    if not payload.lstrip().startswith("{"):
        payload = f'{{"value":{payload}}}'
    own = {name: msgspec.Raw(each) for name, each in added.items()}
    try:
        return encode(read_fields(payload) | own)
    except (msgspec.DecodeError, RecursionError):  # As for NaN. It stays as its producer wrote it.
        return b"%b,%b" % (payload.rstrip()[:-1].encode(), encode(own)[1:])
