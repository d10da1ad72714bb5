"""What is wrong with a quota, and since when, for those who watch the cluster. Pure."""

from __future__ import annotations

from ...schemas.stored.control import Trouble
from ..call import Result
from .quota import Quota

# Calls are stalled after a silence this long, and this many times as long as the usual answer.
STALLED_S, _STALLED_TIMES = 10, 5
# A 429 counts for this long, and for as long as the calls that it held up still wait.
_THROTTLED_S = 10
_LONG_WAIT_S = 2


class Health:
    """It decides nothing about calls. Report each one's end, and ask at each heartbeat."""

    def __init__(self) -> None:
        self.answered_at = 0.0
        self.has_streamed = False  # Since it was last asked.
        self._failed_at = self._throttled_at = 0.0
        self._refused_since = self._failing_since = self._throttled_since = 0.0
        self._waiting_since = self._silent_since = 0.0
        self._heard_at = 0.0  # Anything at all from the provider, a refusal too.

    def end(self, result: Result, now: float) -> None:
        if result.status:
            self._heard_at = now
        if result.kind not in ("failed", "unsent"):
            self._failing_since = 0
        if result.model_answered:
            self.answered_at, self._refused_since = now, 0
        elif result.kind == "throttled":
            self._throttled_since, self._throttled_at = self._throttled_since or now, now
        elif result.kind in ("failed", "unsent"):
            self._failing_since, self._failed_at = self._failing_since or now, now
        elif result.answer.error and result.answer.error.code == "provider_auth":
            self._refused_since, self._failed_at = self._refused_since or now, now

    def trouble(self, quota: Quota, *, waiting: int, now: float) -> Trouble | None:
        """The worst that applies. `waiting` calls would start if the quota let them."""
        self._catch_up(quota, waiting=waiting, now=now)
        if quota.down:
            return Trouble("down", since=now - quota.breaker.open_for_s(now), at=self._failed_at)
        if self._refused_since:
            return Trouble("refused", since=self._refused_since, at=self._failed_at)
        longest_s = max(STALLED_S, _STALLED_TIMES * quota.usual_s)
        if quota.running and now - self._silent_since > longest_s:
            return Trouble("stalled", since=self._silent_since, at=self._silent_since)
        if self._failing_since:  # Too few for the breaker, as when a fallback takes each call.
            return Trouble("failing", since=self._failing_since, at=self._failed_at)
        if self._throttled_since:
            return Trouble("throttled", since=self._throttled_since, at=now)
        if waiting and now - self._waiting_since > _LONG_WAIT_S:
            return Trouble("full", since=self._waiting_since, at=now)
        return None

    def _catch_up(self, quota: Quota, *, waiting: int, now: float) -> None:
        self._waiting_since = (self._waiting_since or now) if waiting else 0
        if not waiting and now > max(quota.paused_until, self._throttled_at + _THROTTLED_S):
            self._throttled_since = 0
        if self.has_streamed:
            self._heard_at, self.has_streamed = now, False
        # Callers who give up do not end a silence, but having nothing to ask does.
        oldest = next(iter(quota.parallelism.open.values()), None)
        if oldest and self._silent_since <= self._heard_at:
            self._silent_since = max(self._heard_at, oldest.started)
        elif not oldest and (
            self._silent_since <= self._heard_at or now - quota.used_at > STALLED_S
        ):
            self._silent_since = 0
