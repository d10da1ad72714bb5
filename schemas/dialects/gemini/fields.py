"""Reading Gemini's fields, each of which may be spelled in camelCase or in snake_case."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from ...bodies.fingerprint import Json
from ..values import invalid

_snake = cache(to_snake)
# Respelling a name is slow, and the API has far fewer and shorter ones than this.
_MAX_FIELDS, _MAX_FIELD_CHARS = 256, 256
camel = lru_cache(maxsize=_MAX_FIELDS)(to_camel)


def check_fields(holders: list[Json]) -> None:
    names = {name for holder in holders for name in holder}
    if len(names) > _MAX_FIELDS or any(len(name) > _MAX_FIELD_CHARS for name in names):
        raise invalid("The tools or requests have fields that are not the API's")


def field(holder: Json, name: str) -> Any:
    """The field with this camelCase name, in either spelling."""
    value = holder.get(name)
    return holder.get(_snake(name)) if value is None else value


def spellings(*names: str) -> frozenset[str]:
    """These camelCase names, in both spellings."""
    return frozenset((*names, *map(_snake, names)))
