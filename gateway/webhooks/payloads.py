"""Reading a delivery's body, and the numbers and times in it."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qs

import msgspec

from ...schemas.errors import Refusal

_FORM = "application/x-www-form-urlencoded"
_MAX_FORM_FIELDS = 100_000
_NUMBER = re.compile(r"-?[0-9]{1,64}(\.[0-9]{1,64})?(e[+-]?[0-9]{1,2})?")
# `2026-03-01 12:00:00 UTC` and `2026-03-01 13:00:00 +0100`, as GitLab writes them.
_SPACED_ZONE = re.compile(r" (?:UTC|GMT)$| (?=[+-][0-9:]+$)")


def parse(body: bytes, content_type: str) -> Any:
    """The JSON value, or a form's fields. GitHub's form has its JSON in the field `payload`."""
    try:
        text = body.decode("utf-8-sig")
        # curl and many scripts call everything a form.
        if not content_type.lower().startswith(_FORM) or _looks_like_json(text):
            return msgspec.json.decode(text)
        fields = parse_qs(text, True, errors="strict", max_num_fields=_MAX_FORM_FIELDS)
        form = {name: each[0] if len(each) == 1 else each for name, each in fields.items()}
        inner = form.get("payload")
        is_wrapper = len(form) == 1 and isinstance(inner, str) and _looks_like_json(inner)
        return msgspec.json.decode(str(inner)) if is_wrapper else form
    except (msgspec.DecodeError, ValueError) as error:
        raise Refusal("invalid_request", f"The body is not UTF-8 JSON or a form: {error}") from None
    except RecursionError:
        raise Refusal("invalid_request", "The body is nested too deeply") from None


def _looks_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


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
