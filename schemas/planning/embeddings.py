"""Splitting an embeddings request into its inputs, and gathering their vectors again."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import lru_cache

import msgspec

from ..bodies import fingerprint
from ..dialects.embedding import Embedding, Vector
from ..dialects.values import obj
from ..errors import Fault, fault
from ..events.wire import WireReply, change_options, encode, failure
from .blame import naming_input
from .plan import PACKED, Plan
from .planner import Planner

_read_vector = msgspec.json.Decoder(Vector).decode
_INPUT_ID = re.compile(r"(.*)#(\d+)/(\d+)", re.DOTALL)
# A step of rendering takes a few milliseconds: this is about 50,000 floats.
_STEP_BYTES = 200_000
# Stands for the rows in an answer. JSON itself never holds this byte.
_ROWS = b"\0"
MIXED = Fault(
    "bad_answer",
    "The vectors differ in width. If the model has changed under its name, run `carpool purge`",
    retryable=False,
)
UNMATCHED = fault(
    "bad_answer", "The provider's vectors do not match the inputs in number, order or width"
)
UNSETTLED = fault(
    "unavailable", "The model changed while the inputs were embedded", retry_after_s=1
)


def split(plan: Plan) -> list[bytes]:
    """A body for each input. Send them with the option `packed` set to the plan's shape."""
    endpoint = plan.target.embedding
    if plan.inputs == 1:
        return [plan.body]
    body = fingerprint.parse(plan.body)
    # The name as it was given: a tenant may be allowed an alias but not what it stands for.
    model = plan.target.model or body["model"]
    return [
        encode(endpoint.merge(each.options, [each.value], model, None))
        for each in endpoint.inputs(body)
    ]


def input_plans(planner: Planner, plan: Plan) -> list[Plan]:
    """A request for each input, whose reply is a packed vector."""
    return list(plan_inputs(planner, plan))


def plan_inputs(planner: Planner, plan: Plan) -> Iterator[Plan]:
    """`input_plans`, one at a time."""
    options = _packed(plan.resolved.raw, plan.shape)
    return (planner.plan(options, body) for body in split(plan))


@lru_cache(maxsize=256)
def _packed(options: bytes, shape: str) -> bytes:
    return change_options(options, packed=shape)


def input_id(request_id: str, index: int, count: int) -> str:
    """The id of one input's request. `read_input_id` undoes it."""
    return f"{request_id}#{index}/{count}" if count > 1 else request_id


def read_input_id(child_id: str) -> tuple[str, int, int]:
    """The whole request's id, this input's index, and the number of inputs."""
    found = _INPUT_ID.fullmatch(child_id)
    return (found[1], int(found[2]), int(found[3])) if found else (child_id, 0, 1)


def id_in_column(column_id: str, places: Sequence[int], count: int, index: int) -> str:
    """The id that one of a column's inputs would have had as a request of its own."""
    return input_id(read_input_id(column_id)[0], places[index] if places else index, count)


def request_inputs(plan: Plan, child_id: str) -> int:
    """How many inputs its caller asked for at once with this one. 0 for a row of a file."""
    count = read_input_id(child_id)[2]
    return 0 if count == 1 and plan.resolved.options.packed else count


def render_vectors(endpoint: Embedding, shape: str, vectors: list[Vector]) -> bytes:
    """The body of the answer, in the provider's format and the shape that the caller asked for."""
    if shape.startswith(PACKED):
        return encode(vectors[0])
    rows = [_render_row(endpoint, shape, n, vector.packed) for n, vector in enumerate(vectors)]
    tokens = sum(vector.tokens for vector in vectors)
    return encode(endpoint.answer(shape, list(map(msgspec.Raw, rows)), tokens, vectors[0].model))


def _render_row(endpoint: Embedding, shape: str, index: int, packed: bytes) -> bytes:
    return encode(endpoint.row(shape, index, packed))


class VectorReply(WireReply, kw_only=True):
    """One input's part of the reply to a column. Its vector was never JSON."""

    load: Callable[[], Vector]


def vector_of(reply: WireReply) -> Vector:
    return reply.load() if isinstance(reply, VectorReply) else _read_vector(reply.content)


def vectors_in(plan: Plan, answer: bytes) -> list[Vector]:
    """The float vectors in the provider's answer to a request that went whole.

    Raises ValueError unless each input has one.
    """
    endpoint = plan.target.embedding
    try:
        data = obj(msgspec.json.decode(answer))
        # Gemini's caller may have asked for just one, and not for a list.
        packed, tokens, model = endpoint.vectors({"embeddings": [data.get("embedding")]} | data)
    except (TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError("malformed") from error
    is_float32 = all(len(each) % 4 == 0 for each in packed)
    if not is_float32 or not endpoint.is_complete(fingerprint.parse(plan.body), data):
        raise ValueError("incomplete")
    return [
        Vector(packed=each, tokens=0 if index else tokens, model=model or plan.lane.model)
        for index, each in enumerate(packed)
    ]


def input_replies(plan: Plan, whole: WireReply) -> list[WireReply] | WireReply:
    """The reply to a request that went whole as a reply for each input, or else a failure."""
    if whole.error:
        return whole
    try:
        vectors = vectors_in(plan, whole.content)
    except ValueError:
        return failure(UNMATCHED, plan.fingerprint)
    return [msgspec.structs.replace(whole, body=msgspec.Raw(encode(each))) for each in vectors]


def summarise(plan: Plan, replies: Sequence[WireReply]) -> WireReply:
    """The reply to the whole request, still without a body, from its inputs' replies."""
    ways = {reply.served for reply in replies}
    first = replies[0]
    return WireReply(
        v=1,
        id=first.id,
        caller=first.caller,
        status="ok",
        served=next(way for way in ("called", "joined", "cached") if way in ways),
        fingerprint=plan.fingerprint,
        flight=first.flight,
        route=first.route,
        unshared=first.unshared,
        http_status=first.http_status,
        answered_at=first.answered_at,
        tokens=(sum(reply.tokens[0] for reply in replies if reply.tokens), 0),
        usd=sum(reply.usd or 0 for reply in replies) or None,
        provider_request_id=first.provider_request_id,
        attempt=first.attempt,
    )


def mixes_settings(fingerprints: Sequence[str], replies: Sequence[WireReply]) -> bool:
    """Whether the inputs were embedded under different settings, as when an alias moves."""
    pairs = zip(fingerprints, replies, strict=True)
    return len({asked == reply.fingerprint for asked, reply in pairs}) > 1


def checked_vectors(plan: Plan, replies: Sequence[WireReply]) -> list[Vector] | None:
    """Each input's vector, or None if their widths disagree, in which case answer `MIXED`."""
    vectors = [vector_of(reply) for reply in replies]
    widths = [len(vector.packed) for vector in vectors]
    return vectors if widths_agree(widths, lambda: asked_widths(plan)) else None


def widths_agree(widths: list[int], asked: Callable[[], list[str | None]]) -> bool:
    """Whether inputs that asked for one width have one. They may come from different calls.

    `asked` gives the request's `asked_widths`. It is called only if the widths differ.
    """
    if len(set(widths)) == 1:
        return True
    wanted = asked()
    return len(set(zip(wanted, widths, strict=True))) == len(set(wanted))


def asked_widths(plan: Plan) -> list[str | None]:
    inputs = plan.target.embedding.inputs(fingerprint.parse(plan.body))
    return [plan.target.embedding.asked_width(each.value) for each in inputs]


def gather(plan: Plan, replies: list[WireReply]) -> WireReply:
    """The reply to the whole request, which is a failure if any input's is.

    For many inputs, `gather_in_steps` lets other work go on meanwhile.
    """
    for index, reply in enumerate(replies):
        if reply.error:
            return naming_input(reply, index) if len(replies) > 1 else reply
    endpoint = plan.target.embedding
    vectors = checked_vectors(plan, replies)
    if vectors is None:
        return failure(MIXED, plan.fingerprint)
    whole = summarise(plan, replies)
    whole.body = msgspec.Raw(render_vectors(endpoint, plan.shape, vectors))
    return whole


def gather_in_steps(
    plan: Plan, replies: Sequence[WireReply], write: Callable[[bytes], object]
) -> Generator[None, None, WireReply]:
    """`gather`, pausing every few milliseconds. It holds only one step's vectors at a time.

    The body goes to `write`, piece by piece, so the reply that is returned has none. If that reply
    is a failure, nothing was written.
    """
    endpoint = plan.target.embedding
    if plan.shape.startswith(PACKED):
        write(encode(vector_of(replies[0])))
        return summarise(plan, replies)

    widths: list[int] = []
    tokens = 0
    for step in _steps(replies):
        if widths:
            yield
        widths += [len(vector.packed) for _, vector in step]
        tokens += sum(vector.tokens for _, vector in step)
    if not widths_agree(widths, lambda: asked_widths(plan)):
        return failure(MIXED, plan.fingerprint)

    answer = endpoint.answer(plan.shape, [msgspec.Raw(_ROWS)], tokens, vector_of(replies[0]).model)
    before, after = encode(answer).split(_ROWS)
    for step in _steps(replies):
        rows = (_render_row(endpoint, plan.shape, n, vector.packed) for n, vector in step)
        write(before + b",".join(rows))
        before = b","
        yield
    write(after)
    return summarise(plan, replies)


def _steps(replies: Sequence[WireReply]) -> Iterator[list[tuple[int, Vector]]]:
    """The vectors with their indexes, a step's worth at a time."""
    step: list[tuple[int, Vector]] = []
    size = 0
    for index, reply in enumerate(replies):
        vector = vector_of(reply)
        step.append((index, vector))
        size += max(len(vector.packed), _STEP_BYTES // 1000)
        if size >= _STEP_BYTES or index == len(replies) - 1:
            yield step
            step, size = [], 0
