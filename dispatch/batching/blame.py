"""What a refused batch may be blamed on: its size, one of its inputs, or its options."""

from __future__ import annotations

import re

import msgspec
from msgspec.structs import replace

from ...schemas.dialects.refusals import message_of
from ...schemas.dialects.values import error_in, text_of
from ...schemas.planning.plan import Plan
from ..call import Result
from .sizes import Size

_TOO_MANY_INPUTS = re.compile(
    r"batch size \d+ >|in one batch|too many inputs|at most \d+ (inputs|items)"
    r"|array length|maximum (allowed )?batch",
    re.IGNORECASE,
)
_TOO_MANY_TOKENS = re.compile(r"tokens per request|request too large for", re.IGNORECASE)


def blamed_size(size: Size, result: Result) -> Size | None:
    """The part of a call's size that its refusal blames, with 0 for the other."""
    message = message_of(error_in(result.answer.body))
    if _TOO_MANY_TOKENS.search(message):
        # Not the count: one huge input would otherwise leave room for only one at a time.
        return Size(inputs=0, tokens=size.tokens)
    return Size(inputs=size.inputs, tokens=0) if _TOO_MANY_INPUTS.search(message) else None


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
