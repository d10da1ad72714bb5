"""Where OpenAI's API is cheaper: the tiers that its hosts offer, and its cache markers."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from ..endpoint import RouteAddress

MARKER = {"prompt_cache_breakpoint": {"mode": "explicit"}}
# Requests that differ in any of these do not share a cached prefix.
CACHE_SETTINGS = (
    *("prompt_cache_key", "service_tier", "response_format", "text", "verbosity"),
    *("reasoning", "reasoning_effort", "parallel_tool_calls", "previous_response_id"),
)
# GPT-5.6 and later, and Anthropic's models behind a router that converts the marker.
CACHES_AT_MARKERS = re.compile(r"gpt-(5\.[6-9]|[6-9])|^anthropic/")

_TIERS = {
    "api.openai.com": ("flex", "batch"),
    "openai.azure.com": ("flex",),  # Its batches need a deployment of their own.
    "openrouter.ai": ("flex",),
    "api.groq.com": ("batch",),  # Its flex is no cheaper.
}


def tiers_at(route: RouteAddress) -> tuple[str, ...]:
    host = f".{urlsplit(route.base_url).hostname}"
    return next((tiers for name, tiers in _TIERS.items() if host.endswith(f".{name}")), ())
