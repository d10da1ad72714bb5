"""embedContent and batchEmbedContents."""

from __future__ import annotations

from typing import Any

import msgspec

from ...bodies.fingerprint import Json
from ..embedding import Embedding, Input, pack, unpack
from ..endpoint import RouteAddress
from ..values import count_of, descend, invalid, obj, objs
from .fields import camel, check_fields, stored_reference

_WIDTH_FIELDS = ("outputDimensionality", "output_dimensionality")


class Embed(Embedding):
    """`embedContent` and `batchEmbedContents`: one is a batch of one."""

    path = "batchEmbedContents"

    def inputs(self, body: Json) -> list[Input]:
        batched = "requests" in body
        common = {k: v for k, v in body.items() if batched and k not in ("requests", "model")}
        items = objs(body["requests"]) if batched else [body]
        complete = not isinstance(body.get("requests"), list) or len(items) == len(body["requests"])
        if not complete or not all(isinstance(item.get("content"), dict) for item in items):
            raise invalid("Each request needs a content object")
        check_fields(items)
        # Options such as the task type are per item here, so they are part of the input. Several
        # parts in one content make one vector, so an item is never split further.
        return [
            Input(options=common, value={camel(k): v for k, v in item.items() if k != "model"})
            for item in items
        ]

    def shape(self, body: Json) -> str:
        return "many" if "requests" in body else "one"

    def references(self, body: Json) -> str:
        return stored_reference(body)

    def merge(
        self, options: Json, values: list[Any], model: str, route: RouteAddress | None
    ) -> Json:
        # A value may be JSON already, so the model is spliced in rather than parsed and added.
        head = msgspec.json.encode({"model": f"models/{model}"})[:-1] + b","
        items = [msgspec.Raw(head + msgspec.json.encode(value)[1:]) for value in values]
        return {"requests": items, **options}

    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        packed = [pack(row["values"]) for row in data["embeddings"]]
        return packed, count_of(obj(data.get("usageMetadata")).get("promptTokenCount")), ""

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
