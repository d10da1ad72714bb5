"""Reading JSON whose shape nobody has checked."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, cast

from ..bodies.fingerprint import Json, trim_edges
from ..bodies.lenient import NOT_JSON, read_json, well_formed
from ..errors import Refusal


def obj(value: object) -> Json:
    """The value if it is a JSON object, or else an empty one.

    Only the provider validates bodies, so these helpers must read any shape without raising.
    """
    # No `cast`, since that is a call, and this runs several times for each event of a stream.
    return value if isinstance(value, dict) else {}  # pyright: ignore[reportUnknownVariableType]


def objs(value: object) -> list[Json]:
    """The objects in a JSON array. A lone object counts as an array of one."""
    if value is None:
        return []
    items: Any = value if isinstance(value, list) else [value]  # pyright: ignore[reportUnknownVariableType]
    return [item for item in items if isinstance(item, dict)]


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(value: object) -> int:
    """The value if it is a believable count, or else 0."""
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0


def is_zero(value: object) -> bool:
    return value == 0 and value is not False


def trim(holder: Json, key: str) -> None:
    """Drop the whitespace at the edges of a field, in place, if it is text."""
    if isinstance(text := holder.get(key), str):
        holder[key] = trim_edges(text)


def trim_content(holder: Json, key: str) -> None:
    """The same, for a field that may also be a list of blocks."""
    trim(holder, key)
    # Whitespace between two blocks is inside the text, so only a lone block is trimmed.
    if len(blocks := objs(holder.get(key))) == 1:
        trim(blocks[0], "text")


def error_in(body: bytes) -> Json:
    """The error object, wherever this server puts it."""
    try:
        data = next(iter(objs(read_json(body))), obj(None))
        # Its words are quoted in events and messages, which must be UTF-8.
        data = obj(read_json(well_formed(json.dumps(data, ensure_ascii=False))))
    except NOT_JSON:
        return {}
    error = data.get("error") or obj(data.get("response")).get("error")
    return {"message": error} if isinstance(error, str) else obj(error) or data


def descend(node: object) -> Iterator[Json]:
    """Every object in a JSON value."""
    pending = [node]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield cast(Json, item)
            pending.extend(cast(Json, item).values())
        elif isinstance(item, list):
            pending.extend(cast(list[object], item))


def invalid(message: str) -> Refusal:
    return Refusal("invalid_request", message)
