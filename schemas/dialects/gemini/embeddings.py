"""embedContent and batchEmbedContents."""

from __future__ import annotations

from typing import Any, cast

import msgspec
from pydantic.alias_generators import to_snake

from ...bodies.fingerprint import Json, outgoing
from ..embedding import Embedding, Input, is_filled, pack, unpack
from ..endpoint import RouteAddress
from ..values import count_of, descend, obj, objs
from .fields import camel, check_fields

_WIDTH_FIELDS = ("outputDimensionality", "output_dimensionality")
_read_verbatim = msgspec.json.Decoder(Json, float_hook=msgspec.Raw).decode


def _fields(*plain: str, **nested: Json) -> Json:
    """Each name in both spellings, with the fields that are known inside it."""
    known = {name: Json() for name in plain} | nested
    return known | {to_snake(name): inner for name, inner in known.items()}


# The fields that are known to act on each input alone, and to leave its vector a list of floats.
_OPTIONS = ("taskType", "title", "outputDimensionality", "autoTruncate")
_PART = _fields(
    "text", inlineData=_fields("mimeType", "data"), fileData=_fields("mimeType", "fileUri")
)
_ITEM = _fields(
    "model", *_OPTIONS, embedContentConfig=_fields(*_OPTIONS), content=_fields("role", parts=_PART)
)
_BATCH = _fields("model", requests=_ITEM)


def _add_unknown(holder: Json, known: Json, unknown: set[str]) -> None:
    for name, value in holder.items():
        if name not in known:
            unknown.add(name)
        elif not isinstance(value, str):
            for inner in objs(value):
                _add_unknown(inner, known[name], unknown)


def _items(body: Json) -> list[object]:
    """What there is to embed. Empty if `requests` is not a list."""
    items = body.get("requests", [body])
    return cast(list[object], items) if isinstance(items, list) else []


class Embed(Embedding):
    """`embedContent` and `batchEmbedContents`: one is a batch of one."""

    path = "batchEmbedContents"

    def inputs(self, body: Json) -> list[Input]:
        batched = "requests" in body
        common = {k: v for k, v in body.items() if batched and k not in ("requests", "model")}
        items = list(map(obj, _items(body)))
        if not all(isinstance(item.get("content"), dict) for item in items):
            return []
        check_fields(items)
        # Options such as the task type are per item here, so they are part of the input. Several
        # parts in one content make one vector, so an item is never split further.
        return [
            Input(options=common, value={camel(k): v for k, v in item.items() if k != "model"})
            for item in items
        ]

    def unknown_options(self, body: Json) -> set[str]:
        unknown: set[str] = set()
        _add_unknown(body, _BATCH if "requests" in body else _ITEM, unknown)
        return unknown

    def is_complete(self, body: Json, data: Json) -> bool:
        rows = objs(data.get("embeddings" if "requests" in body else "embedding"))
        filled = all(is_filled(row.get("values")) for row in rows)
        return filled and 0 < len(rows) == len(_items(body))

    def tokens(self, data: Json) -> int:
        return count_of(obj(data.get("usageMetadata")).get("promptTokenCount"))

    def with_model(self, body: bytes, model: str) -> bytes:
        # Each item of a batch must name the model of the path, which may have been an alias.
        body, name = outgoing(body, None), f"models/{model}"
        parsed = _read_verbatim(body)
        holders = objs(parsed.get("requests")) + ([parsed] if "model" in parsed else [])
        if all(holder.get("model") == name for holder in holders):
            return body
        for holder in holders:
            holder["model"] = name
        return msgspec.json.encode(parsed)

    def shape(self, body: Json) -> str:
        return "many" if "requests" in body else "one"

    def merge(
        self, options: Json, values: list[Any], model: str, route: RouteAddress | None
    ) -> Json:
        # A value may be JSON already, so the model is spliced in rather than parsed and added.
        head = msgspec.json.encode({"model": f"models/{model}"})[:-1] + b","
        items = [msgspec.Raw(head + msgspec.json.encode(value)[1:]) for value in values]
        return {"requests": items, **options}

    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        packed = [pack(row["values"]) for row in data["embeddings"]]
        return packed, self.tokens(data), ""

    def row(self, shape: str, index: int, packed: bytes) -> Json:
        return {"values": unpack(packed)}

    def answer(self, shape: str, rows: list[Any], tokens: int, model: str) -> Json:
        usage = {"usageMetadata": {"promptTokenCount": tokens}}
        return ({"embedding": rows[0]} if shape == "one" else {"embeddings": rows}) | usage

    def harmless_input(self, like: bytes) -> object:
        return {"content": {"parts": [{"text": "a"}]}}

    def asked_width(self, value: object) -> str | None:
        for node in descend(value):
            for name in _WIDTH_FIELDS:
                if name in node:
                    return str(node[name])
        return None
