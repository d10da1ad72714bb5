"""Reading what a provider's refusal means: wait, give up on the request, or on the quota."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects import DIALECTS
from ...schemas.dialects.refusals import (
    DURATION_PART,
    RateHeaders,
    RefusalReader,
    duration_s,
    message_of,
    number,
)
from ..call import Kind

# Providers have been seen asking for a day. Longer than this, a hint means that the quota is gone.
_LONGEST_WAIT_S = 3600
_TRY_AGAIN = re.compile(rf"(?:try again|retry) in ((?:{DURATION_PART.pattern})+)", re.IGNORECASE)


def _readers() -> list[RefusalReader]:
    """Every dialect's, since a proxy may pass on one provider's refusal through another's API."""
    return [dialect.refusals for dialect in DIALECTS.values()]


def rate_headers() -> list[RateHeaders]:
    """The headers in which any provider states its limits."""
    return [names for reader in _readers() for names in reader.rate_headers]


def status_of(error: Json) -> int:
    """The status that an error delivered with HTTP 200 stands for."""
    code = str(error.get("code"))
    if re.fullmatch(r"[45][0-9][0-9]", code):
        return int(code)
    for reader in _readers():
        if status := reader.status_of(error):
            return status
    return 502


def classify(
    status: int, headers: Mapping[str, str], error: Json, now: float
) -> tuple[Kind, float | None]:
    """What kind of refusal this is, and how many seconds to wait if the provider says."""
    readers = _readers()
    if any(reader.can_never_fit(status, error) for reader in readers):
        return "rejected", None
    if status == 402 and not any(reader.credit_is_only_held(error) for reader in readers):
        return "rejected", None  # Until a smaller request is refused too.
    wait_s = retry_hint(headers, error, now)
    if status in (402, 429):
        spent = any(reader.quota_is_spent(error) for reader in readers)
        if spent or (wait_s or 0) > _LONGEST_WAIT_S:
            return "exhausted", None
        return "throttled", wait_s
    if status >= 500 or status in (408, 409, 424):
        return "failed", wait_s and min(wait_s, _LONGEST_WAIT_S)
    return "rejected", None


def is_our_key(status: int, error: Json) -> bool:
    """Whether the provider turned down the route's credential. Such bodies may quote it."""
    readers = _readers()
    if any(reader.blames_key(error) for reader in readers):
        return True
    return status == 401 and not any(reader.blames_prompt(error) for reader in readers)


def is_in_doubt(status: int, kind: Kind, error: Json) -> bool:
    """Whether only another request can show if this refusal is about all of them."""
    if (status, kind) not in ((402, "rejected"), (403, "rejected"), (500, "failed")):
        return False
    return not any(
        reader.blames_prompt(error) or reader.can_never_fit(status, error) for reader in _readers()
    )


def retry_hint(headers: Mapping[str, str], error: Json, now: float) -> float | None:
    """How many seconds the provider asks us to wait, from its most precise statement."""
    stated_s = _retry_after_s(headers, now)
    if stated_s is not None:
        return stated_s
    waits_s = [wait_s for reader in _readers() for wait_s in reader.waits_s(error)]
    if in_words := _TRY_AGAIN.search(message_of(error)):
        waits_s.append(duration_s(in_words[1]))
    if not waits_s:
        # A reset time is when the limit is whole again, so it is only a last resort.
        waits_s = [wait_s for reader in _readers() for wait_s in reader.resets_s(headers)]
    return max(waits_s, default=0) or None


def _retry_after_s(headers: Mapping[str, str], now: float) -> float | None:
    """The wait in `Retry-After-Ms`, or else in `Retry-After` as seconds or as a date."""
    milliseconds = number(headers.get("retry-after-ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    text = headers.get("retry-after")
    seconds = number(text)
    if text and seconds is None:
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(text):
                return max(0, mktime_tz(date) - now)
    return seconds
