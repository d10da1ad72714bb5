"""OpenAI's embeddings endpoint."""

from __future__ import annotations

from typing import Any, cast

import msgspec

from ...bodies.fingerprint import Json
from ..embedding import Embedding, Input, pack, unpack
from ..endpoint import RouteAddress
from ..values import count_of, invalid, obj, objs, text_of


def is_google(route: RouteAddress) -> bool:
    """Whether the route is Google's copy of this API, which is stricter than the original."""
    return route.base_url.rstrip("/").endswith("/v1beta/openai")


class Embeddings(Embedding):
    path = "/v1/embeddings"

    def inputs(self, body: Json) -> list[Input]:
        given = body.get("input")
        many = isinstance(given, list) and not (given and type(cast(Any, given)[0]) is int)
        values = cast(list[object], given if many else [given])
        options = {k: v for k, v in body.items() if k not in ("input", "encoding_format", "model")}
        inputs: list[Input] = []
        for value in values:
            if isinstance(value, str):
                inputs.append(Input(options=options, value=value))
            elif isinstance(value, list) and set(map(type, cast(list[object], value))) == {int}:
                ids = cast(list[int], value)
                inputs.append(Input(options=options, value=ids, tokens=len(ids)))
            elif isinstance(value, msgspec.Raw) and bytes(value).startswith(b"["):
                # A token array in a body so large that it was left unparsed.
                tokens = bytes(value).count(b",") + 1
                inputs.append(Input(options=options, value=value, tokens=tokens))
            else:
                raise invalid("input must be text, a token array, or a list of either")
        return inputs

    def shape(self, body: Json) -> str:
        wanted = body.get("encoding_format") or "float"
        if wanted not in ("float", "base64"):
            raise invalid("encoding_format must be float or base64")
        return wanted

    def merge(
        self, options: Json, values: list[Any], model: str, route: RouteAddress | None
    ) -> Json:
        body = {"model": model, "input": values, **options}
        # Base64 is a quarter of the size and needs no parsing, but Google refuses extra fields.
        return body | {"encoding_format": "base64"} if route and not is_google(route) else body

    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        rows = objs(data["data"])
        # Google leaves out an index of 0, and some servers leave out all of them.
        numbered = any("index" in row for row in rows)
        by_index = {row.get("index", 0 if numbered else n): row for n, row in enumerate(rows)}
        found = [by_index[index]["embedding"] for index in range(len(rows))]
        packed = [msgspec.convert(v, bytes) if isinstance(v, str) else pack(v) for v in found]
        usage = obj(data.get("usage"))
        tokens = count_of(usage.get("prompt_tokens") or usage.get("total_tokens"))
        return packed, tokens, text_of(data.get("model"))

    def row(self, shape: str, index: int, packed: bytes) -> Json:
        # The JSON encoder writes bytes as base64.
        value = packed if shape == "base64" else unpack(packed)
        return {"object": "embedding", "index": index, "embedding": value}

    def answer(self, shape: str, rows: list[Any], tokens: int, model: str) -> Json:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": rows, "model": model, "usage": usage}

    def harmless_input(self, like: bytes) -> object:
        is_token_array = like.startswith(b"[")
        return [1] if is_token_array else "a"
