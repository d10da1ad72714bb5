"""From the flags of `audit` and `replay` to a filter."""

from __future__ import annotations

import re
import time
from datetime import datetime
from math import inf

from ...client.history import Filter
from ...schemas.settings.environment import SetupError
from ...schemas.stored.audit import SERVED

_FLAGS = ("since", "until", "tenant", "caller", "id", "fingerprint", "outcome", "offsets")
_RESULTS = (
    *SERVED,
    *("error", "expired", "shed", "cancelled"),
    *("duplicate", "superseded", "polled", "pending"),
)
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhd])")
_UNIX = re.compile(r"\d{9,10}(?:\.\d+)?")
_OFFSETS = re.compile(r"(\d{1,6}):(\d{1,18})?(-)?(\d{1,18})?")


def read_filter(*given: str | None) -> Filter:
    """Takes the values of `_FLAGS`, in their order."""
    if "" in given:  # An unset shell variable must not widen an export or a resend to everything.
        raise SetupError(f"--{_FLAGS[given.index('')]} is empty")
    since, until, tenant, caller, request_id, fingerprint, outcome, offsets = (
        value or "" for value in given
    )
    results = frozenset(outcome.lower().replace(",", " ").split())
    if unknown := results.difference(_RESULTS):
        raise SetupError(f"--outcome: {min(unknown)!r} is not one of {', '.join(_RESULTS)}")
    if not re.fullmatch("[0-9a-f]{0,64}", fingerprint.lower()):
        raise SetupError("--fingerprint takes up to 64 hexadecimal digits")
    if re.search("[\ud800-\udfff]", tenant + caller + request_id):
        raise SetupError("--tenant, --caller or --id is not valid UTF-8")
    start, end = _moment("--since", since, 0), _moment("--until", until, inf)
    if start >= end:
        raise SetupError("--since must be before --until")
    return Filter(
        *(start, end, tenant, caller, request_id, fingerprint.lower(), results), *_place(offsets)
    )


def _moment(flag: str, text: str, default: float) -> float:
    if not (text := text.strip()):
        return default
    if age := _AGE.fullmatch(text.lower()):
        return time.time() - float(age[1]) * _UNITS_S[age[2]]
    try:
        return float(text) if _UNIX.fullmatch(text) else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise SetupError(
            f"{flag}: {text!r} is not a time. Give an age such as 15m, 2h or 7d, a time such as "
            "2026-08-01T09:30 (local, unless it has a zone), or Unix seconds."
        ) from None


def _place(text: str) -> tuple[int | None, range | None]:
    if not text:
        return None, None
    if found := _OFFSETS.fullmatch(text):
        partition, first, dash, last = found.groups()
        last = last if dash else first
        if offsets := range(int(first or 0), int(last) + 1 if last else 2**62):
            return int(partition), offsets
    raise SetupError("--offsets takes PARTITION:FIRST-LAST, such as 3:100-250 or 3:100-")
