"""What a provider stores for an account: the ids that answers bring, and that requests name."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple, cast

from ..bodies.fingerprint import Json
from .values import obj, objs

_PLAIN_ADDRESS = re.compile(
    r"https?://([a-z0-9._-]+)(?::\d+)?(?:[/?]|\Z)", re.IGNORECASE | re.ASCII
)


class Reference(NamedTuple):
    """A place where a request names something that is stored at the provider."""

    field: str
    id: str = ""  # Empty for what belongs to the whole account, so that no tenant can have made it.


class Made(NamedTuple):
    """An id that a provider has given out."""

    id: str
    lasting: bool = False  # The provider keeps it until it is deleted.


FindMade = Callable[[Json], Iterable[Made]]


def referring(field: str, value: object) -> Iterator[Reference]:
    """What a field that holds an id, or a list of them, refers to. Any other shape has no owner."""
    for each in cast(list[object], value) if isinstance(value, list) else [value]:
        if each is not None and each != "":
            yield Reference(field=field, id=each if isinstance(each, str) else "")


def referring_or_holding(field: str, value: object) -> Iterator[Reference]:
    """The same, for a field that may instead hold an object with an `id`."""
    return referring(field, obj(value).get("id") if obj(value) else value or None)


def fields_in(body: object, opaque: Container[str]) -> Iterator[tuple[str, object]]:
    """Every field at any depth, apart from what lies under those that hold the caller's data."""
    pending = [body]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += cast(list[object], item)
        elif isinstance(item, dict):
            for name, value in cast(Json, item).items():
                if name not in opaque:
                    yield name, value
                    if not isinstance(value, str):
                        pending.append(value)


def miscased(names: Iterable[str]) -> Callable[[str], bool]:
    """Tells a field that differs from one of these only in case, which some servers ignore."""
    exact = frozenset(names)
    folded = frozenset(map(str.casefold, exact))
    return lambda name: name not in exact and name.casefold() in folded


def texts_at(data: Json, path: str) -> list[str]:
    """The texts at a dotted path, which leads through lists as well."""
    *steps, last = path.split(".")
    holders = [data]
    for step in steps:
        holders = [inner for holder in holders for inner in objs(holder.get(step))]
    return [text for holder in holders if isinstance(text := holder.get(last), str) and text]


def ids_at(*paths: str, lasting: bool = False) -> FindMade:
    """Finds ids at exactly these paths. Elsewhere an answer may echo an id that its caller sent."""
    return lambda data: [
        Made(id=text, lasting=lasting) for path in paths for text in texts_at(data, path)
    ]


def host_of(url: str) -> str:
    """The host of a web address that every parser reads alike. Empty for any other text."""
    found = _PLAIN_ADDRESS.match(url)
    return found[1].lower().rstrip(".") if found else ""
