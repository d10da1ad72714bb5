"""Reading who sent an event that is too large to parse, or of which only the start is known."""

from __future__ import annotations

import re
from contextlib import suppress

import msgspec

_SKIMMED_BYTES = 2**16
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
# A bracket, or a string with the string that follows it if it is a key.
_TOKEN = re.compile(rb"([\[{])|([\]}])|(%b)(?:\s*:\s*(%b))?" % (_STRING, _STRING) + rb'|(")')
_WANTED = (b'"id"', b'"caller"', b'"tenant"')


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
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                found[name[1:-1].decode()] = msgspec.json.decode(text, type=str)
    return found
