"""Many embedding inputs in one call: how many fit, the body, and whose vector is whose."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import msgspec

from ..schemas import fingerprint
from ..schemas.answer import Answer
from ..schemas.dialects.base import Embedding, descend, text_of
from ..schemas.fingerprint import Json
from ..schemas.plan import Plan
from ..schemas.settings import Limits, Route
from . import signals
from .call import Result

_SIZE_WORDS = re.compile(
    r"batch size \d+ >|in one batch|too many inputs|at most \d+ (inputs|items)|tokens per request"
    r"|array length|maximum (allowed )?batch",
    re.IGNORECASE,
)
_DIMENSIONS = ("dimensions", "outputDimensionality", "output_dimensionality")


@dataclass(slots=True)
class Room:
    """The most that one call may hold."""

    inputs: int
    tokens: float
    bytes: int

    @classmethod
    def of(cls, route: Route, limits: Limits) -> Room:
        tokens: float = route.max_batch_tokens
        if limits.tpm:
            # One call should be a small part of a minute's tokens, unless calls are scarcer still.
            tokens = min(tokens, limits.tpm * max(0.02, 1 / (limits.rpm or 50)))
        inputs = route.max_batch_inputs or (100 if route.is_google else 2048)
        return cls(inputs, tokens, route.max_batch_bytes)


def body(endpoint: Embedding, plans: list[Plan], route: Route) -> bytes:
    options = msgspec.json.decode(plans[0].batch)[0]
    values = [msgspec.Raw(plan.value) for plan in plans]
    return msgspec.json.encode(endpoint.merge(options, values, plans[0].lane.model, route))


def answers(endpoint: Embedding, plans: list[Plan], data: Json) -> list[Answer]:
    """Raises ValueError unless there is one sound vector for each input."""
    vectors, tokens, model = endpoint.vectors(data)
    if len(vectors) != len(plans):
        raise ValueError("count")
    # Gemini sets the width per input. Some servers ignore the width asked for, which is their
    # answer to give, so only inputs that asked alike must be alike.
    widths: dict[object, int] = {}
    for plan, vector in zip(plans, vectors, strict=True):
        if (
            not vector
            or len(vector) % 4
            or widths.setdefault(_asked(plan), len(vector)) != len(vector)
        ):
            raise ValueError("width")
    weights = [plan.tokens for plan in plans]
    model = model or plans[0].lane.model
    return [
        Answer(1, "vector", 200, vector, tokens_in=share, reported_model=model, reusable=True)
        for vector, share in zip(vectors, _shares(tokens or sum(weights), weights), strict=True)
    ]


def _asked(plan: Plan) -> object:
    if not plan.value.startswith(b"{"):
        return None
    nodes = descend(fingerprint.parse(plan.value))
    return next((str(node[name]) for node in nodes for name in _DIMENSIONS if name in node), None)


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
    param = text_of(signals.error_in(answer.body).get("param"))
    about_inputs = not param or "input" in param
    return result.kind == "rejected" and answer.http_status not in (404, 502) and about_inputs


def blames_the_size(result: Result) -> bool:
    message = text_of(signals.error_in(result.answer.body).get("message"))
    return bool(_SIZE_WORDS.search(message[:2000]))


def harmless(plan: Plan) -> Plan:
    """The same options with an input that any model takes. If this fails, every input will."""
    value: object = [1] if plan.value.startswith(b"[") else "a"
    if plan.value.startswith(b"{"):
        value = {"content": {"parts": [{"text": "a"}]}}
    return replace(plan, value=msgspec.json.encode(value), tokens=1)
