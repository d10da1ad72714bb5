"""JSON as the providers' SDKs read it, which is more than msgspec does."""

from __future__ import annotations

import json
from typing import Any

import msgspec

JSON_TYPE = "application/json"
# The type of JSON that travels as a reply's `text`, because strict readers would refuse it.
JSON_AS_TEXT = "application/json; charset=utf-8"
NOT_JSON = (ValueError, RecursionError)
# What msgspec raises for bytes that it will not read.
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_json(data: bytes | str) -> Any:
    """Takes half an emoji, NaN, a byte order mark and UTF-16. Raises one of `NOT_JSON`."""
    return json.loads(data)


def well_formed(text: str) -> str:
    """Text that UTF-8 can hold: an emoji's halves are joined, and a lone half becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
