"""The dialects that Carpool speaks. To add one, write its module and list it here."""

from __future__ import annotations

from functools import lru_cache

from ..errors import Refusal
from . import gemini, openai
from .base import Dialect, Target

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        openai.OpenAI(),
        gemini.Gemini(),
    )
}
# Spoken by a route that names no kind, and to a caller that no other dialect recognises.
DEFAULT_DIALECT = DIALECTS["openai"]


def route_kinds() -> list[str]:
    """Every value that a route's `kind` may have."""
    return [kind.name for dialect in DIALECTS.values() for kind in dialect.kinds]


def dialect_of_kind(name: str) -> Dialect:
    """The dialect that routes of this kind speak. Raises LookupError if there is none."""
    for dialect in DIALECTS.values():
        if any(kind.name == name for kind in dialect.kinds):
            return dialect
    raise LookupError(f"No dialect has the route kind {name!r}")


@lru_cache(maxsize=1024)
def resolve(url: str) -> Target:
    """What a request's `url` asks for. Raises Refusal if no dialect serves it."""
    # Events carry every stream as server-sent events, so asking for them changes nothing.
    path = url.removesuffix("?alt=sse")
    for dialect in DIALECTS.values():
        if target := dialect.resolve(path):
            return target
    raise Refusal("not_found", unknown_url(path))


def unknown_url(asked: str) -> str:
    """What to tell a caller whose URL no dialect serves."""
    served = ", ".join(path for dialect in DIALECTS.values() for path in dialect.served_paths())
    path = asked.partition("?")[0][:200]  # A query may hold a key.
    return f"Unknown url {path!r}. Carpool serves {served}"
