"""The flex tier, and what a call costs by a typical price list."""

from typing import Literal

from aiohttp import web

from .call import Call
from .openai_dialect import openai_error
from .replies import error_for

Flex = Literal["open", "full", "unsupported"]

# USD per million tokens, as `[prices]` takes them.
PRICE = {"input": 2.5, "cached_input": 0.25, "cache_write": 3.125, "output": 10}


def admit_to_flex(call: Call, flex: Flex) -> web.Response | None:
    """Set the call's tier. Returns the refusal, if it asks for flex and cannot have it."""
    if "flex" not in (call.body.get("service_tier"), call.body.get("serviceTier")):
        return None
    if flex == "unsupported":
        return error_for(call, 400, "Flex is not available for this model.")
    if flex == "full" and call.dialect == "gemini":
        return error_for(call, 503, "The model is overloaded.")
    if flex == "full":
        why = "Flex does not have sufficient resources to serve this request."
        return openai_error(429, why, code="flex_unavailable", type="resource_unavailable")
    call.tier = "flex"
    return None


def usd_for(call: Call) -> float:
    plain = call.prompt_tokens - call.cached_tokens - call.written_tokens
    usd = (
        plain * PRICE["input"]
        + call.cached_tokens * PRICE["cached_input"]
        + call.written_tokens * PRICE["cache_write"]
        + call.completion_tokens * PRICE["output"]
    ) / 1e6
    return usd / 2 if call.tier else usd
