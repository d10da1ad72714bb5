"""The dialects that Carpool speaks. To add one, write its module and list it here."""

from __future__ import annotations

from functools import lru_cache

from ..errors import Refusal
from . import anthropic, gemini, openai
from .base import Dialect, Target

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        openai.OpenAI(),
        gemini.Gemini(),
        anthropic.Anthropic(),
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
def resolve(url: str, method: str = "POST", dialect: str | None = None) -> Target:
    """What a request asks for. Raises Refusal if no dialect serves it.

    Some paths, such as `/v1/files`, are in several dialects. Then the one named comes first.
    """
    if dialect is not None and dialect not in DIALECTS:
        raise Refusal("invalid_request", f"dialect: must be one of {', '.join(DIALECTS)}")
    # Events carry every stream as server-sent events, so asking for them changes nothing.
    path = url.removesuffix("?alt=sse")
    shared = next(filter(None, (each.resolve(path) for each in DIALECTS.values())), None)
    if shared and method == "POST":
        return shared
    for each in sorted(DIALECTS.values(), key=lambda each: each.name != dialect):
        if target := each.resolve_passed(method, url):
            return target
    if shared:
        raise Refusal("method_not_allowed", "This path takes POST")
    raise Refusal("not_found", unknown_url(path))


def unknown_url(asked: str) -> str:
    """What to tell a caller whose URL no dialect serves."""
    served = ", ".join(path for dialect in DIALECTS.values() for path in dialect.served_paths())
    path = asked.partition("?")[0][:200]  # A query may hold a key.
    return f"Unknown url {path!r}. Carpool passes on files, audio and the like, and serves {served}"
