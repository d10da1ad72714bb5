"""Many embedding inputs in one call: how many fit, the body, and whose vector is whose."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects import DIALECTS
from ...schemas.dialects.embedding import Embedding
from ...schemas.dialects.refusals import message_of
from ...schemas.dialects.values import error_in, text_of
from ...schemas.planning.plan import Plan
from ...schemas.settings.routes import Limits, Route
from ...schemas.stored.answer import Answer
from ..call import Result
from .sizes import Size

_TOO_MANY_INPUTS = re.compile(
    r"batch size \d+ >|in one batch|too many inputs|at most \d+ (inputs|items)"
    r"|array length|maximum (allowed )?batch",
    re.IGNORECASE,
)
_TOO_MANY_TOKENS = re.compile(r"tokens per request|request too large for", re.IGNORECASE)
# Long enough to search a batch. Any longer would refuse a model that has really been replaced.
_DOUBT_S = 60


@dataclass(slots=True)
class BatchLimits:
    """The most that one call may hold."""

    inputs: int
    tokens: float
    bytes: int
    bounds: Sequence[Size] = ()  # It must be within the inputs or the tokens of each.

    @classmethod
    def of(cls, route: Route, limits: Limits) -> BatchLimits:
        tokens: float = route.max_batch_tokens
        if limits.tpm:
            # One call should be a small part of a minute's tokens, unless calls are scarcer still.
            tokens = min(tokens, limits.tpm * max(0.02, 1 / (limits.rpm or 50)))
        inputs = route.max_batch_inputs or DIALECTS[route.dialect].max_batch_inputs(route)
        return cls(inputs=inputs, tokens=tokens, bytes=route.max_batch_bytes)

    def hold(self, inputs: int, tokens: int, size: int) -> bool:
        if inputs > self.inputs or tokens > self.tokens or size > self.bytes:
            return False
        return not self.bounds or all(
            inputs <= bound.inputs or tokens <= bound.tokens for bound in self.bounds
        )


def blamed_size(size: Size, result: Result) -> Size | None:
    """The part of a call's size that its refusal blames, with 0 for the other."""
    message = message_of(error_in(result.answer.body))
    if _TOO_MANY_TOKENS.search(message):
        # Not the count: one huge input would otherwise leave room for only one at a time.
        return Size(inputs=0, tokens=size.tokens)
    return Size(inputs=size.inputs, tokens=0) if _TOO_MANY_INPUTS.search(message) else None


class Widths:
    """Checks that inputs which asked alike got vectors of one width.

    Some servers ignore the width asked for, which is their answer to give. So the measure is the
    rest of the batch, and it is remembered while the odd one out is sought and sent alone.
    """

    def __init__(self) -> None:
        # For inputs that asked alike: their usual width, and when to forget it.
        self._usual: dict[object, tuple[int, float]] = {}

    def agree(self, plans: list[Plan], vectors: list[bytes], now: float) -> bool:
        self._usual = {name: each for name, each in self._usual.items() if now < each[1]}
        if not self._usual and len(set(map(len, vectors))) == 1:
            return True
        seen: dict[object, Counter[int]] = {}
        for plan, vector in zip(plans, vectors, strict=True):
            name = plan.lane.model, plan.batch_key, _asked_width(plan)
            seen.setdefault(name, Counter())[len(vector)] += 1
        for name, counts in seen.items():
            if len(counts) > 1:
                _, width = max((count, width) for width, count in counts.items() if width)
                self._usual.setdefault(name, (width, now + _DOUBT_S))
        return all(
            set(counts) == {self._usual[name][0]}
            for name, counts in seen.items()
            if name in self._usual
        )


def body(endpoint: Embedding, plans: list[Plan], route: Route) -> bytes:
    """The request that embeds these inputs, which must have equal batch keys."""
    options = msgspec.json.decode(plans[0].batch_key)[0]
    values = [msgspec.Raw(plan.input_json) for plan in plans]
    return msgspec.json.encode(endpoint.merge(options, values, plans[0].lane.model, route))


def answers(endpoint: Embedding, plans: list[Plan], data: Json, widths: Widths) -> list[Answer]:
    """Raises ValueError unless there is one sound vector for each input."""
    vectors, tokens, model = endpoint.vectors(data)
    if len(vectors) != len(plans):
        raise ValueError("count")
    if not widths.agree(plans, vectors, time.time()):
        raise ValueError("width")
    if not all(map(_is_sound, vectors)):
        raise ValueError("values")
    weights = [plan.tokens for plan in plans]
    model = model or plans[0].lane.model
    return [
        Answer(
            v=1,
            form="vector",
            http_status=200,
            body=vector,
            tokens_in=share,
            reported_model=model,
            reusable=True,
        )
        for vector, share in zip(vectors, _shares(tokens or sum(weights), weights), strict=True)
    ]


def _is_sound(vector: bytes) -> bool:
    # NaN and infinity, which JSON cannot carry, have every bit of the exponent set.
    tops = vector[3::4]
    return 0 < len(vector) == 4 * len(tops) and 0x7F not in tops and 0xFF not in tops


def _asked_width(plan: Plan) -> str | None:
    if not plan.input_json.startswith(b"{"):
        return None  # Text and token arrays have no fields to ask with.
    return plan.target.embedding.asked_width(fingerprint.parse(plan.input_json))


def _shares(total: int, weights: list[int]) -> list[int]:
    """Whole numbers in proportion to the weights, which add up to the total exactly."""
    whole = sum(weights)
    marks = [round(total * so_far / whole) for so_far in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(marks)]


def may_blame_an_input(result: Result) -> bool:
    """Whether a smaller batch might fare better."""
    answer = result.answer
    if result.kind == "violated" or (answer.error and answer.error.code == "bad_answer"):
        return result.kind != "failed"
    param = text_of(error_in(answer.body).get("param"))
    about_inputs = not param or "input" in param
    return result.kind == "rejected" and answer.http_status not in (404, 502) and about_inputs


def harmless(plan: Plan) -> Plan:
    """The same options with an input that any model takes. If this fails, every input will."""
    value = plan.target.embedding.harmless_input(like=plan.input_json)
    return replace(plan, input_json=msgspec.json.encode(value), tokens=1)
