"""Reading a delivery's body, and the numbers and times in it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qs

from ..bodies.lenient import read_json
from ..bodies.weighing import VALUE_BYTES, count_values
from ..errors import Refusal

Reserve = Callable[[int], None]

_FORM = "application/x-www-form-urlencoded"
_MAX_FORM_FIELDS = 100_000
MAX_VALUES = 1_000_000
# Most deliveries are smaller than this, and too small to be worth counting.
_UNCOUNTED_BYTES = 2**14
_JSON_START = re.compile(rb"\s*[{\[]")
_NUMBER = re.compile(r"-?[0-9]{1,64}(\.[0-9]{1,64})?(e[+-]?[0-9]{1,2})?")
# `2026-03-01 12:00:00 UTC` and `2026-03-01 13:00:00 +0100`, as GitLab writes them.
_SPACED_ZONE = re.compile(r" (?:UTC|GMT)$| (?=[+-][0-9:]+$)")


def parse(body: bytes, content_type: str, reserve: Reserve = lambda size: None) -> Any:
    """The JSON value, or a form's fields. GitHub's form has its JSON in the field `payload`.

    `reserve` is first told how much memory that will take, and may refuse.
    """
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        # curl and many scripts call everything a form.
        if not content_type.lower().startswith(_FORM) or _JSON_START.match(body):
            return _decode(body, reserve)
        _admit(body.count(b"%"), "escapes", reserve)
        fields = parse_qs(body.decode(), True, errors="strict", max_num_fields=_MAX_FORM_FIELDS)
        form = {name: each[0] if len(each) == 1 else each for name, each in fields.items()}
        given = form.get("payload")
        inner = given.encode() if len(form) == 1 and isinstance(given, str) else b""
        return _decode(inner, reserve) if _JSON_START.match(inner) else form
    except ValueError as error:
        raise Refusal("invalid_request", f"The body is not UTF-8 JSON or a form: {error}") from None
    except RecursionError:
        raise Refusal("invalid_request", "The body is nested too deeply") from None


def _decode(body: bytes, reserve: Reserve) -> Any:
    if len(body) > _UNCOUNTED_BYTES:
        # Counting needs UTF-8, whose JSON has no zero byte. Otherwise the worst is assumed.
        count = len(body) // 3 if b"\0" in body else count_values(body, MAX_VALUES)
        _admit(count, "JSON values", reserve)
    return read_json(body)


def _admit(count: int, what: str, reserve: Reserve) -> None:
    if count > MAX_VALUES:
        raise Refusal("too_large", f"The body has over {MAX_VALUES:,} {what}")
    reserve(count * VALUE_BYTES)


def number_of(text: str) -> int | float | None:
    """A number as itself and a time as Unix seconds, so that any spellings compare rightly."""
    text = text.strip()
    if number := _NUMBER.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    for read in (_iso_time, parsedate_to_datetime):
        with suppress(ValueError, OverflowError):
            moment = read(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _iso_time(text: str) -> datetime:
    return datetime.fromisoformat(_SPACED_ZONE.sub("", text.upper()))
