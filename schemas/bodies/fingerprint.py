"""The canonical form of a body, and the hash that says which requests are equivalent."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any, cast

import msgspec

from ..errors import Refusal
from ..events.public import MAX_INPUTS
from .weighing import count_values

Json = dict[str, Any]

VERSION = 1
MAX_DEPTH = 128
# Enough for the most inputs that a request may have, at their wordiest.
MAX_VALUES = 300_000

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
_SPACE = " \t\r\n"
_LEADING_SPACE = re.compile(f"[{_SPACE}]*")
_LONE_RETURN = re.compile(r"\r(?!\n)")


def _number(text: str) -> float | int:
    value = float(text)
    # Past 2**53 a float no longer names one integer.
    if abs(value) < 2**53:
        return int(value) if value.is_integer() else value
    return cast(float, msgspec.Raw(text))


class _Inputs(msgspec.Struct):
    input: msgspec.Raw = msgspec.Raw(b"null")


_decode_inputs = msgspec.json.Decoder(_Inputs).decode
_decode = msgspec.json.Decoder(Json, float_hook=_number).decode
_decode_verbatim = msgspec.json.Decoder(Json, float_hook=msgspec.Raw).decode
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_hashes_within_limit = deque[int](maxlen=256)
_TOO_DEEP = f"The body is nested deeper than {MAX_DEPTH} levels"


def parse(body: bytes) -> Json:
    """Parse a request body, with one spelling for each number.

    Token arrays that would pass the limit on values stay as their JSON, each in a `msgspec.Raw`.
    """
    try:
        return _decode(body) if len(body) <= MAX_VALUES else _decode_large(body, _decode)
    except msgspec.ValidationError as error:
        raise Refusal("invalid_request", f"The body must be a JSON object: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal("invalid_request", f"The body is not valid UTF-8 JSON: {error}") from None
    except RecursionError:
        raise Refusal("invalid_request", _TOO_DEEP) from None


def _decode_large(body: bytes, decode: Callable[[bytes], Json]) -> Json:
    if _has_few_values(body):
        return decode(body)
    inputs = bytes(_decode_inputs(body).input)
    if arrays := _token_arrays(inputs):
        rest = body.replace(inputs, b"null", 1)
        if count_values(rest, MAX_VALUES) <= MAX_VALUES:
            parsed = decode(rest)
            if parsed["input"] is None:  # Or the same text came earlier, and that was replaced.
                return parsed | {"input": arrays}
    raise Refusal("too_large", f"The body has over {MAX_VALUES:,} JSON values")


def _has_few_values(body: bytes) -> bool:
    """A body is parsed again on its way, and counting takes several times as long as that.

    Only its hash is remembered, so that its memory is not held. Unless `PYTHONHASHSEED` is set,
    Python seeds that at random, so a caller cannot make one body pass for another.
    """
    if hash(body) not in _hashes_within_limit:
        if count_values(body, MAX_VALUES) > MAX_VALUES:
            return False
        _hashes_within_limit.append(hash(body))
    return True


def _token_arrays(inputs: bytes) -> list[msgspec.Raw]:
    """Each array in canonical form, if this valid JSON is a list of token arrays."""
    if inputs.count(b"[") > MAX_INPUTS + 1 or inputs.translate(None, b"0123456789,[] \t\r\n"):
        return []
    compact = inputs.translate(None, b" \t\r\n")
    if not compact.startswith(b"[[") or not compact.endswith(b"]]"):
        return []
    rows = compact[2:-2].split(b"],[")
    if not all(rows) or any(b"[" in row or b"]" in row for row in rows):
        return []
    return [msgspec.Raw(b"[%b]" % row) for row in rows]


def canonical(body: Json) -> bytes:
    """Encode a parsed body for hashing. This consumes it."""
    _freeze_ordered(body, MAX_DEPTH)
    return _encode_sorted(body)


def _freeze_ordered(node: Any, depth: int, frozen: bool = False) -> None:
    if not depth:
        raise Refusal("invalid_request", _TOO_DEEP)
    pairs = cast(Json, node).items() if isinstance(node, dict) else enumerate(node)
    for key, value in pairs:
        if isinstance(value, dict | list):
            # Only the outermost is encoded, or each level would copy all that is below it.
            outermost = not frozen and key in _ORDERED
            _freeze_ordered(value, depth - 1, frozen or outermost)
            if outermost:
                node[key] = msgspec.Raw(_encode(value))


def digest(*fields: object, content: bytes = b"") -> str:
    """Hash fields and content. JSON marks where each field ends, so no two inputs run together."""
    hashed = sha256(_head(fields))
    hashed.update(content)
    return hashed.hexdigest()


def digests(fields: tuple[object, ...], *, contents: Iterable[bytes]) -> list[str]:
    """The `digest` of the same fields with each of these contents."""
    head = _head(fields)
    return [sha256(head + content).hexdigest() for content in contents]


def _head(fields: tuple[object, ...]) -> bytes:
    return _encode_sorted((VERSION, *fields))


def trim_edges(text: str) -> str:
    """Drop leading blank lines and trailing space, with no more than one copy at a time."""
    if text[:1] not in _SPACE:
        return text.rstrip(_SPACE)
    space = _LEADING_SPACE.match(text)
    lead = space.end() if space else 0
    if lone := _LONE_RETURN.search(text, 0, lead):
        lead = lone.start()
    return text[text.rfind("\n", 0, lead) + 1 : len(text.rstrip(_SPACE))]


def outgoing(body: bytes, model: str | None) -> bytes:
    """The caller's own bytes, unless the model must be pinned or a key is repeated.

    Parsers disagree on which of two equal keys wins, so the provider is sent the one that was
    hashed. Dropping a key always drops a colon, unless an escaped colon hides the loss.
    """
    small = len(body) <= MAX_VALUES
    parsed = _decode_verbatim(body) if small else _decode_large(body, _decode_verbatim)
    if model is not None and parsed.get("model") != model:
        return _encode(parsed | {"model": model})
    plain = _encode(parsed)
    intact = plain == body or (plain.count(b":") == body.count(b":") and b"\\u003" not in body)
    return body if intact else plain


def rewritten(body: bytes, change: Callable[[Json], None]) -> bytes:
    """A body that `parse` has taken, after a change in place. Numbers keep their spelling."""
    parsed = _decode_verbatim(body)
    change(parsed)
    return _encode(parsed)
