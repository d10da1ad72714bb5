"""Reading a little of an event that is too large to parse, or of which only the start is known."""

from __future__ import annotations

import re
from contextlib import suppress

import msgspec

from ..bodies.lenient import UNREADABLE
from ..errors import Refusal
from .public import MAX_NAME_CHARS

MAX_OPTIONS_BYTES = 2**20
# An escaped character may take twelve bytes.
_MAX_NAME_BYTES = 12 * MAX_NAME_CHARS + 2
_ABSENT = msgspec.Raw(b"null")
_SKIMMED_BYTES = 2**16
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
# A bracket, or a string with the string that follows it if it is a key.
_TOKEN = re.compile(rb"([\[{])|([\]}])|(%b)(?:\s*:\s*(%b))?" % (_STRING, _STRING) + rb'|(")')
_WANTED = (b'"id"', b'"caller"', b'"tenant"')


class _Outline(msgspec.Struct):
    """Decoding this steps over all other fields, and builds nothing for them."""

    id: msgspec.Raw = _ABSENT
    caller: msgspec.Raw = _ABSENT
    tenant: msgspec.Raw = _ABSENT
    body: msgspec.Raw = _ABSENT


_outline = msgspec.json.Decoder(_Outline).decode


def check_options(event: bytes) -> None:
    """Raises Refusal if too much lies beside the body, and msgspec's errors if it is not JSON."""
    if len(event) - len(_outline(event).body) > MAX_OPTIONS_BYTES:
        raise too_many_options()


def too_many_options() -> Refusal:
    return Refusal(
        "too_large", f"The fields beside the body are over {MAX_OPTIONS_BYTES >> 20} MiB"
    )


def shortened(event: bytes) -> bytes:
    """An event from the same sender that is cheap to parse."""
    if len(event) <= _SKIMMED_BYTES:
        return event
    try:
        outline = _outline(event)
    except UNREADABLE:
        return msgspec.json.encode(sender_fields(event))
    given = {"id": outline.id, "caller": outline.caller, "tenant": outline.tenant}
    return msgspec.json.encode(
        {name: raw if len(raw) <= _MAX_NAME_BYTES else "" for name, raw in given.items()}
    )


def sender_fields(start: bytes) -> dict[str, str]:
    """Those of `id`, `caller` and `tenant` that are among an event's first 64 KiB."""
    found: dict[str, str] = {}
    depth = 0
    for token in _TOKEN.finditer(start[:_SKIMMED_BYTES]):
        opens, closes, name, text, cut_string = token.groups()
        if cut_string:
            break
        depth += bool(opens) - bool(closes)
        if depth == 1 and text and name in _WANTED:
            with suppress(*UNREADABLE):
                found[name[1:-1].decode()] = msgspec.json.decode(text, type=str)
    return found
