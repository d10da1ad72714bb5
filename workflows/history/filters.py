"""From the flags of `audit` and `replay` to a filter."""

from __future__ import annotations

import re
import time
from datetime import datetime
from math import inf

from ...client.history import Filter
from ...schemas.settings.environment import SetupError
from ...schemas.stored.audit import SERVED

_RESULTS = (
    *SERVED,
    *("error", "expired", "shed", "cancelled"),
    *("duplicate", "superseded", "polled", "pending"),
)
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhd])")
_UNIX = re.compile(r"\d{9,10}(?:\.\d+)?")
_OFFSETS = re.compile(r"(\d{1,6}):(\d{1,18})?(-)?(\d{1,18})?")


def read_filter(
    *,
    since: str | None = None,
    until: str | None = None,
    tenant: str | None = None,
    caller: str | None = None,
    id: str | None = None,
    fingerprint: str | None = None,
    outcome: str | None = None,
    offsets: str | None = None,
) -> Filter:
    """Takes each flag's text as a person writes it. Raises SetupError, which names the flag."""
    since, until = _text("--since", since), _text("--until", until)
    tenant, caller, id = _text("--tenant", tenant), _text("--caller", caller), _text("--id", id)
    fingerprint = _text("--fingerprint", fingerprint)
    outcome, offsets = _text("--outcome", outcome), _text("--offsets", offsets)
    results = frozenset(outcome.lower().replace(",", " ").split())
    if unknown := results.difference(_RESULTS):
        raise SetupError(f"--outcome: {min(unknown)!r} is not one of {', '.join(_RESULTS)}")
    if not re.fullmatch("[0-9a-f]{0,64}", fingerprint.lower()):
        raise SetupError("--fingerprint takes up to 64 hexadecimal digits")
    if re.search("[\ud800-\udfff]", tenant + caller + id):
        raise SetupError("--tenant, --caller or --id is not valid UTF-8")
    start, end = _moment("--since", since, 0), _moment("--until", until, inf)
    if start >= end:
        raise SetupError("--since must be before --until")
    partition, span = _place(offsets)
    return Filter(
        since=start,
        until=end,
        tenant=tenant,
        caller=caller,
        id=id,
        fingerprint=fingerprint.lower(),
        results=results,
        partition=partition,
        offsets=span,
    )


def _text(flag: str, value: str | None) -> str:
    if value == "":  # An unset shell variable must not widen an export or a resend to everything.
        raise SetupError(f"{flag} is empty")
    return value or ""


def _moment(flag: str, text: str, default: float) -> float:
    text = text.strip()
    if not text:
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
