"""Reading Gemini's fields, each of which may be spelled in camelCase or in snake_case."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

from pydantic.alias_generators import to_camel, to_snake

from ...bodies.fingerprint import Json
from ..values import descend, invalid, objs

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


def stored_reference(body: Json) -> str:
    """The field, if any, that refers to something stored at Google."""
    if body.get("cachedContent") or body.get("cached_content"):
        return "cachedContent"
    if any(field(tool, "fileSearch") is not None for tool in objs(body.get("tools"))):
        return "fileSearch"
    uses_file = any(node.get("fileData") or node.get("file_data") for node in descend(body))
    return "fileData" if uses_file else ""
