"""The inputs of an embeddings request, each with the fingerprint that it has on its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec

from ..bodies import fingerprint
from ..bodies.fingerprint import Json, canonical
from ..dialects.embedding import Input
from ..errors import Refusal
from .plan import Inputs, Ownership, Plan, Work

BYTES_PER_TOKEN = 4
# Images and audio are long but cheap, so an estimate from size alone must have a ceiling.
_MAX_ESTIMATE = 100_000
_TOO_DEEP = "The body is nested too deeply"

_encode = msgspec.json.Encoder().encode


def estimate_tokens(text: bytes) -> int:
    return min(len(text) // BYTES_PER_TOKEN, _MAX_ESTIMATE)


def frame(options: Json, *, named: bool) -> tuple[bytes, bytes]:
    """What is hashed before and after each input with these options. This consumes them.

    `named`: they include some of the route's `per_input_options`. Earlier releases split whatever
    the options, so their vectors must not be found.
    """
    return b'named{"input":' if named else b'{"input":', b"," + canonical({"options": options})[1:]


def read_input(plan: Plan, given: Input) -> tuple[bytes, int, bytes]:
    """Its JSON, an estimate of its tokens, and the bytes that are hashed. This consumes it."""
    _, value, tokens = given
    try:
        as_json = hashed = _encode(value)
    except RecursionError:
        raise Refusal("invalid_request", _TOO_DEEP) from None
    if not tokens and not isinstance(value, str):
        hashed = canonical({"input": value})[len(b'{"input":') : -1]
    return as_json, tokens or estimate_tokens(as_json) or 1, hashed.join(plan.input_frame)


def batch_key(plan: Plan, given: Input) -> bytes:
    """Equal for inputs that may go out in one call. Text and token arrays may not."""
    parts = given.options, plan.target.path, given.tokens is None, plan.headers
    try:
        return msgspec.json.encode(parts, order="sorted")
    except RecursionError:
        raise Refusal("invalid_request", _TOO_DEEP) from None


def inputs_of(plan: Plan) -> Inputs | None:
    """For a plan that has `inputs`. None if they may not all go out in one call."""
    given = plan.target.embedding.inputs(fingerprint.parse(plan.body))
    if len({each.tokens is None for each in given}) > 1:
        return None
    key = batch_key(plan, given[0])
    values, tokens, hashed = zip(*[read_input(plan, each) for each in given], strict=True)
    fingerprints = fingerprint.digests(plan.scope, contents=hashed)
    return Inputs(batch_key=key, fingerprints=fingerprints, values=values, tokens=tokens)


def input_planner(plan: Plan, inputs: Inputs) -> Callable[[int], Plan]:
    """Gives the plan of the input at an index. Its `body` is still that of them all."""

    def plan_of(index: int) -> Plan:
        return msgspec.structs.replace(
            plan,
            ownership=Ownership.SHARED,
            work=Work.ONE_INPUT,
            inputs=1,
            column=None,
            fingerprint=inputs.fingerprints[index],
            batch_key=inputs.batch_key,
            input_json=inputs.values[index],
            tokens=inputs.tokens[index],
        )

    return plan_of


def each_input(plan: Plan) -> list[Plan]:
    """The quick way to a plan for each of many texts. To send one alone, take `on_its_own`."""
    inputs = inputs_of(plan) if plan.inputs > 1 else None
    return list(map(input_planner(plan, inputs), range(plan.inputs))) if inputs else [plan]


def together(plans: Sequence[Plan]) -> Inputs:
    """The inputs of these plans, which must have equal batch keys."""
    return Inputs(
        batch_key=plans[0].batch_key,
        fingerprints=[plan.fingerprint for plan in plans],
        values=[plan.input_json for plan in plans],
        tokens=[plan.tokens for plan in plans],
    )


def on_its_own(plan: Plan) -> bytes:
    """The body of a request for just the input whose plan this is."""
    return body_of(plan, together([plan]), [0])


def body_of(plan: Plan, inputs: Inputs, indexes: list[int]) -> bytes:
    """A request for just these inputs."""
    options = msgspec.json.decode(inputs.batch_key)[0]
    values = [msgspec.Raw(inputs.values[index]) for index in indexes]
    return _encode(plan.target.embedding.merge(options, values, plan.asked_model, None))
