"""The APIs that Carpool speaks. To add one, write its module and list it here."""

from __future__ import annotations

from functools import lru_cache

from ..errors import Refusal
from .base import Dialect, Target
from .gemini import Gemini
from .openai import OpenAI

DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (OpenAI(), Gemini())}


@lru_cache(maxsize=1024)
def resolve(url: str) -> Target:
    path = url.removesuffix("?alt=sse")
    for dialect in DIALECTS.values():
        if target := dialect.resolve(path):
            return target
    served = ", ".join(path for dialect in DIALECTS.values() for path in dialect.served)
    raise Refusal("not_found", f"Unknown url. Carpool serves {served}")
