"""A request's prompt as a provider's cache sees it: blocks, in the order that it reads them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

from ..bodies.fingerprint import Json
from .values import obj, objs


class Block(NamedTuple):
    """A part of the prompt. One that has a `holder` can carry a cache marker."""

    role: object
    content: object
    holder: Json | None = None  # It is `holder[field]`, or the item at `place` in that list.
    field: str = ""
    place: int = 0

    def mark(self, marker: Json, text_type: str) -> None:
        """Change the body that it came from. A string becomes one block with the same text."""
        assert self.holder is not None
        given = self.holder[self.field]
        if isinstance(given, str):
            self.holder[self.field] = [{"type": text_type, "text": given, **marker}]
        else:
            obj(given[self.place]).update(marker)


def blocks_in(
    holder: Json, field: str, *, role: object, markable: tuple[str, ...]
) -> Iterator[Block]:
    """The blocks of a field that is text or a list. `markable` has the types that take a marker."""
    given = holder.get(field)
    if isinstance(given, str):
        # Providers refuse a marker on a blank block.
        yield Block(role, given, holder if markable and given.strip() else None, field)
    elif isinstance(given, list):
        for index, item in enumerate(cast(list[object], given)):
            fits = isinstance(item, dict) and _takes_marker(cast(Json, item), markable)
            yield Block(role, cast(object, item), holder if fits else None, field, index)


def _takes_marker(block: Json, markable: tuple[str, ...]) -> bool:
    return block.get("type") in markable and bool(str(block.get("text", "-")).strip())


def blocks_of_turns(
    turns: object, *, roles: tuple[str, ...], markable: tuple[str, ...]
) -> Iterator[Block]:
    """Those of a conversation. Only the content of these `roles` takes a marker."""
    for turn in objs(turns):
        role = turn.get("role")
        if rest := {name: turn[name] for name in turn if name not in ("role", "content")}:
            yield Block(role, rest)
        yield from blocks_in(turn, "content", role=role, markable=markable if role in roles else ())
