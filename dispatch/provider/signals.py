"""Reading what a provider's refusal means: wait, give up on the request, or on the quota."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.base import obj, objs, text_of
from ..call import Kind

# Azure has been seen asking for a day. Longer than this, a hint means that the quota is gone.
_LONGEST_WAIT_S = 3600
_NO_MONEY = {
    *("insufficient_quota", "billing_not_active", "organization_usage_limit_exceeded"),
    "enforced_spend_limit_reached",
}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)")
_TRY_AGAIN = re.compile(rf"(?:try again|retry) in ((?:{_SPAN.pattern})+)", re.IGNORECASE)
_SIZES = re.compile(r"Limit:? (\d{1,18}),.{0,40}?Requested:? (\d{1,18})")
_NO_QUOTA = re.compile(r"limit: 0\b|credits are depleted")


def status_of(error: Json) -> int:
    """The status that an error delivered with HTTP 200 stands for."""
    code = str(error.get("code"))
    if re.fullmatch(r"[45][0-9][0-9]", code):
        return int(code)
    if code == "rate_limit_exceeded" or _no_money(error):
        return 429
    return 400 if "invalid" in f"{code} {error.get('type')}" else 502


def classify(
    status: int, headers: Mapping[str, str], error: Json, now: float
) -> tuple[Kind, float | None]:
    message = text_of(error.get("message"))[:2000]
    wait_s = retry_hint(headers, error, now)
    source = obj(error.get("metadata"))
    if status == 402:
        if source.get("reason") == "weight_exceeds_budget":
            return "rejected", None
        if source.get("limit_source") != "openrouter_in_flight_budget":
            return "exhausted", None
    if status in (402, 429):
        sizes = _SIZES.search(message)
        if sizes and int(sizes[2]) > int(sizes[1]):
            return "rejected", None
        spent = _no_money(error) or _daily(error) or _NO_QUOTA.search(message)
        if spent or (wait_s or 0) > _LONGEST_WAIT_S:
            return "exhausted", None
        return "throttled", wait_s
    # llama.cpp reports an input that can never fit as a server error.
    if (status >= 500 and "too large to process" not in message) or status in (408, 409, 424):
        return "failed", wait_s and min(wait_s, _LONGEST_WAIT_S)
    return "rejected", None


def is_our_key(status: int, error: Json) -> bool:
    """Whether the provider turned down the route's credential. Such bodies may quote it."""
    reasons = [detail.get("reason") for detail in objs(error.get("details"))]
    moderated = "flagged_input" in obj(error.get("metadata"))  # OpenRouter's 403.
    return (status in (401, 403) and not moderated) or "API_KEY_INVALID" in reasons


def _no_money(error: Json) -> bool:
    names = error.get("type"), error.get("code"), obj(error.get("details")).get("error_code")
    return not _NO_MONEY.isdisjoint(map(text_of, names))


def _daily(error: Json) -> bool:
    return any(
        word in text_of(violation.get("quotaId"))
        for detail in objs(error.get("details"))
        for violation in objs(detail.get("violations"))
        for word in ("PerDay", "Daily")
    )


def retry_hint(headers: Mapping[str, str], error: Json, now: float) -> float | None:
    """How long the provider asks us to wait, from its most precise statement."""
    if (ms := number(headers.get("retry-after-ms"))) is not None:
        return ms / 1000
    if after := headers.get("retry-after"):
        if (seconds := number(after)) is not None:
            return seconds
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(after):
                return max(0, mktime_tz(date) - now)
    delays = [text_of(detail.get("retryDelay")) for detail in objs(error.get("details"))]
    if said := _TRY_AGAIN.search(text_of(error.get("message"))[:2000]):
        delays.append(said[1])
    if not any(delays):
        # A reset time is when the limit is whole again, so it is only a last resort.
        delays = [
            headers.get(f"x-ratelimit-reset-{unit}", "")
            for unit in ("requests", "tokens")
            if number(headers.get(f"x-ratelimit-remaining-{unit}")) == 0
        ]
    return max(map(_duration, delays), default=0) or None


def number(text: str | None) -> float | None:
    with suppress(ValueError):
        if text and math.isfinite(value := float(text)) and value >= 0:
            return value
    return None


def _duration(text: str) -> float:
    return sum(float(amount) * _UNITS[unit] for amount, unit in _SPAN.findall(text[:100]))
