"""Many embedding inputs in one call: its body, and whose vector is whose."""

from __future__ import annotations

import time
from collections import Counter
from itertools import accumulate, pairwise

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.embedding import Embedding
from ...schemas.planning.plan import Plan
from ...schemas.settings.routes import Route
from ...schemas.stored.answer import Answer

# Long enough to search a batch. Any longer would refuse a model that has really been replaced.
_DOUBT_S = 60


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
