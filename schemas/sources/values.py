"""Reading the value of a record of a pipeline's source, in each format."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ..dialects.values import obj
from ..errors import Refusal
from ..events.wire import read_fields
from . import payloads
from .rendering import type_of
from .templates import as_json

_NOT_TEXT = (
    "The value is not UTF-8 text, so it may be Avro or Protobuf. A pipeline reads JSON, "
    "Debezium's JSON or plain text: convert the topic first"
)


class Value(NamedTuple):
    payload: Any
    whole: Any
    event: str = ""
    text: str | None = None  # The payload's own JSON, in which no number has lost a digit.
    deletes: bool = False  # Then `payload` is what was deleted, if that is known.


DELETED = Value(payload=None, whole=None, deletes=True)


def read_value(value: bytes | None, form: str) -> Value | None:
    """None if it tells of no change to any key. Raises Refusal if it is not in this format."""
    if value is None:
        return DELETED
    try:
        text = value.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError:
        raise Refusal("invalid_request", _NOT_TEXT) from None
    if text.startswith("\0"):  # As a schema registry's serialisers begin.
        raise Refusal("invalid_request", _NOT_TEXT)
    return _READERS[form](text)


def _read_text(text: str) -> Value:
    payload = {"text": text}
    return Value(payload=payload, whole=payload)


def _read_json(text: str) -> Value:
    try:
        payload = payloads.parse(text.encode(), content_type="")
    except Refusal as refusal:
        if refusal.fault.code == "too_large":
            raise
        why = 'The value is not JSON, or is nested too deeply. For plain text, set format = "text"'
        raise Refusal("invalid_request", why) from None
    return Value(payload=payload, whole=payload, event=type_of(payload), text=text)


def _read_debezium(text: str) -> Value | None:
    change = obj(_read_json(text).payload)
    # Kafka Connect's JSON converter puts the schema beside each value, unless it is told not to.
    if change.keys() == {"schema", "payload"}:
        if change["payload"] is None:
            return DELETED
        change, text = obj(change["payload"]), _text_of("payload", text, change)
    match change.get("op"):
        case "d":
            return Value(payload=change.get("before"), whole=change, event="d", deletes=True)
        case "c" | "u" | "r" as op if isinstance(change.get("after"), dict):
            row = _text_of("after", text, change)
            return Value(payload=change["after"], whole=change, event=op, text=row)
        case "t" | "m":  # A table was truncated, or a message was logged.
            return None
        case _:
            why = "The value is not a Debezium change, with `op` and an object in `after`"
            raise Refusal("invalid_request", why)


def _text_of(name: str, text: str, parsed: dict[str, Any]) -> str:
    """The JSON of one field of an object."""
    try:
        return bytes(read_fields(text)[name]).decode()
    except (msgspec.DecodeError, RecursionError):  # As for NaN.
        return as_json(parsed[name])


_READERS: dict[str, Callable[[str], Value | None]] = {
    "json": _read_json,
    "debezium": _read_debezium,
    "text": _read_text,
}
