"""OpenAI's embeddings endpoint."""

from __future__ import annotations

from typing import Any, cast
from urllib.parse import urlsplit

import msgspec

from ...bodies.fingerprint import Json
from ..embedding import Embedding, Input, is_filled, pack, unpack
from ..endpoint import RouteAddress
from ..values import count_of, obj, objs, text_of

# Each is known to act on each input alone, and to leave its vector a list of floats.
_KNOWN_FIELDS = frozenset({"model", "input", "encoding_format", "dimensions", "user"})
_FLOAT32_HOSTS = (".api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com")


def is_google(route: RouteAddress) -> bool:
    """Whether the route is Google's copy of this API, which is stricter than the original."""
    return route.base_url.rstrip("/").endswith("/v1beta/openai")


def _sends_float32(route: RouteAddress) -> bool:
    """Whether the route is OpenAI's or Azure's own host, whose base64 is known to be float32."""
    return f".{urlsplit(route.base_url).hostname}".endswith(_FLOAT32_HOSTS)


def _values(body: Json) -> list[object]:
    """What there is to embed. A lone token array is one thing."""
    given = body.get("input")
    many = isinstance(given, list) and not (given and type(cast(Any, given)[0]) is int)
    return cast(list[object], given if many else [given])


def _in_order(data: Json) -> list[Any]:
    """An answer's vectors by index. Raises TypeError or LookupError if it is malformed."""
    rows = objs(data["data"])
    # Google leaves out an index of 0, and some servers leave out all of them.
    numbered = any("index" in row for row in rows)
    by_index = {row.get("index", 0 if numbered else n): row for n, row in enumerate(rows)}
    return [by_index[index]["embedding"] for index in range(len(rows))]


class Embeddings(Embedding):
    path = "/v1/embeddings"
    base64_shape = "base64"
    may_refer = False

    def inputs(self, body: Json) -> list[Input]:
        if body.get("encoding_format") not in (None, "float", "base64"):
            return []
        options = {k: v for k, v in body.items() if k not in ("input", "encoding_format", "model")}
        inputs: list[Input] = []
        for value in _values(body):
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
                return []
        return inputs

    def unknown_options(self, body: Json) -> set[str]:
        return body.keys() - _KNOWN_FIELDS

    def is_complete(self, body: Json, data: Json) -> bool:
        try:
            vectors = _in_order(data)
        except (TypeError, LookupError):
            return False
        return 0 < len(vectors) == len(_values(body)) and all(map(is_filled, vectors))

    def tokens(self, data: Json) -> int:
        usage = obj(data.get("usage"))
        return count_of(usage.get("prompt_tokens") or usage.get("total_tokens"))

    def shape(self, body: Json) -> str:
        return body.get("encoding_format") or "float"

    def merge(
        self, options: Json, values: list[Any], model: str, route: RouteAddress | None
    ) -> Json:
        body = {"model": model, "input": values, **options}
        # Base64 is a quarter of the size and needs no parsing.
        return body | {"encoding_format": "base64"} if route and _sends_float32(route) else body

    def may_try_base64(self, route: RouteAddress) -> bool:
        return not _sends_float32(route) and not is_google(route)

    def in_base64(self, merged: bytes) -> bytes:
        return merged[:-1] + b',"encoding_format":"base64"}'

    def vectors(self, data: Json) -> tuple[list[bytes], int, str]:
        found = _in_order(data)
        packed = [msgspec.convert(v, bytes) if isinstance(v, str) else pack(v) for v in found]
        return packed, self.tokens(data), text_of(data.get("model"))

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
