"""The canonical form of a body, and the hash that says which requests are equivalent."""

from __future__ import annotations

import re
from hashlib import sha256
from typing import Any, cast

import msgspec

from .errors import Refusal

Json = dict[str, Any]

VERSION = 1
MAX_DEPTH = 128
MAX_CONTAINERS = 2_000_000

# Key order under these names reaches the model: it steers generation or is rendered into the
# prompt. `properties` also catches schemas inside fields that Carpool has never heard of.
_ORDERED = frozenset(
    {
        *("schema", "properties", "parameters", "input_schema", "output_schema"),
        *("responseSchema", "response_schema", "responseJsonSchema", "response_json_schema"),
        *("parametersJsonSchema", "parameters_json_schema", "args", "arguments", "response"),
        *("guided_json", "structured_outputs", "chat_template_kwargs", "documents"),
    }
)
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\r?\n)+")


def _number(text: str) -> float | int:
    value = float(text)
    # Past 2**53 a float no longer names one integer.
    if abs(value) < 2**53:
        return int(value) if value.is_integer() else value
    return cast(float, msgspec.Raw(text))


_decode = msgspec.json.Decoder(Json, float_hook=_number).decode
_decode_verbatim = msgspec.json.Decoder(Json, float_hook=msgspec.Raw).decode
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_TOO_DEEP = f"The body is nested deeper than {MAX_DEPTH} levels"


def parse(body: bytes) -> Json:
    """Parse a request body, with one spelling for each number."""
    # Each takes some 100 bytes and a microsecond. Those in strings count too, but are few.
    if len(body) > 2 * MAX_CONTAINERS and body.count(b"{") + body.count(b"[") > MAX_CONTAINERS:
        raise Refusal("too_large", f"The body has over {MAX_CONTAINERS:,} objects and arrays")
    try:
        return _decode(body)
    except msgspec.ValidationError as error:
        raise Refusal("invalid_request", f"The body must be a JSON object: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal("invalid_request", f"The body is not valid UTF-8 JSON: {error}") from None
    except RecursionError:
        raise Refusal("invalid_request", _TOO_DEEP) from None


def canonical(body: Json) -> bytes:
    """Encode a parsed body for hashing. This consumes it."""
    _freeze_ordered(body, MAX_DEPTH)
    return _encode_sorted(body)


def _freeze_ordered(node: Any, depth: int) -> None:
    if not depth:
        raise Refusal("invalid_request", _TOO_DEEP)
    pairs = cast(Json, node).items() if isinstance(node, dict) else enumerate(node)
    for key, value in pairs:
        if isinstance(value, dict | list):
            _freeze_ordered(value, depth - 1)
            if key in _ORDERED:
                node[key] = msgspec.Raw(_encode(value))


def digest(*fields: object, content: bytes = b"") -> str:
    """Hash fields and content. JSON marks where each field ends, so no two inputs run together."""
    hashed = sha256(_encode_sorted((VERSION, *fields)))
    hashed.update(content)
    return hashed.hexdigest()


def trim_edges(text: str) -> str:
    blank = _LEADING_BLANK_LINES.match(text)
    return text[blank.end() if blank else 0 :].rstrip(" \t\r\n")


def outgoing(body: bytes, model: str | None) -> bytes:
    """The caller's own bytes, unless the model must be pinned or a key is repeated.

    Parsers disagree on which of two equal keys wins, so the provider is sent the one that was
    hashed. Dropping a key always drops a colon, unless an escaped colon hides the loss.
    """
    parsed = _decode_verbatim(body)
    if model is not None and parsed.get("model") != model:
        return _encode(parsed | {"model": model})
    plain = _encode(parsed)
    intact = plain == body or (plain.count(b":") == body.count(b":") and b"\\u003" not in body)
    return body if intact else plain
