"""The simulator's rate limits, and the 429s that enforce them."""

import time

from aiohttp import web

from .call import Call
from .gemini_dialect import REQUESTS_PER_MINUTE, TOKENS_PER_MINUTE, gemini_error
from .openai_dialect import openai_error


class Bucket:
    """A token bucket. It tracks what is owed, not what is left, so its size can change."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.per_s = self.size = self.owed = 0.0
        self._refilled_at = time.monotonic()

    def refill(self, per_s: float, size: float) -> "Bucket":
        now = time.monotonic()
        self.owed = min(size, max(0.0, self.owed - (now - self._refilled_at) * per_s))
        self.per_s, self.size, self._refilled_at = per_s, size, now
        return self

    def headers(self) -> dict[str, str]:
        full_in_ms = round(1000 * self.owed / self.per_s)
        return {
            f"x-ratelimit-limit-{self.unit}": str(round(self.per_s * 60)),
            f"x-ratelimit-remaining-{self.unit}": str(int(self.size - self.owed)),
            f"x-ratelimit-reset-{self.unit}": (
                f"{full_in_ms}ms" if full_in_ms < 1000 else f"{full_in_ms / 1000:g}s"
            ),
        }


def charge(call: Call, buckets: list[Bucket], retry_after_s: float | None) -> web.Response | None:
    """Take the call's cost from every bucket, or from none and return a 429."""
    costs = [(bucket, call.total_tokens if bucket.unit == "tokens" else 1) for bucket in buckets]
    for bucket, cost in costs:
        if bucket.owed + cost > bucket.size:
            return _throttled(call, bucket, cost, retry_after_s)
    for bucket, cost in costs:
        bucket.owed += cost
    return None


def _throttled(call: Call, bucket: Bucket, cost: int, retry_after_s: float | None) -> web.Response:
    limit = round(bucket.per_s * 60)
    if call.dialect.startswith("gemini"):
        return gemini_error(
            429,
            f"You exceeded your current quota. limit: {limit}, model: {call.model}",
            retry_after_s=retry_after_s,
            quota_id=TOKENS_PER_MINUTE if bucket.unit == "tokens" else REQUESTS_PER_MINUTE,
            wrapped=call.dialect != "gemini",
        )
    quota = f"{call.model} on {bucket.unit} per min ({bucket.unit[0].upper()}PM): Limit {limit}"
    if cost > bucket.size:
        message, retry_after_s = f"Request too large for {quota}, Requested {cost}.", None
    else:
        message = f"Rate limit reached for {quota}, Used {int(bucket.owed)}, Requested {cost}."
    return openai_error(
        429, message, type=bucket.unit, code="rate_limit_exceeded", retry_after_s=retry_after_s
    )
