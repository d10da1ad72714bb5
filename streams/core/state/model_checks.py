"""Noticing that a model has changed under its name, before its stored vectors are served.

The known text is the one that is being asked for: it is embedded again, and compared with its
stored vector. A match vouches for every vector that was stored from then on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ....schemas.dialects.embedding import unpack
from ....schemas.planning.plan import Plan
from ....schemas.stored.answer import Answer
from ..flights.call import FlightCall

# As a part of the vector's length. Batching and other hardware move one by less than this.
_NOISE = 0.05


@dataclass(slots=True)
class ModelCheck:
    """What one worker knows of one tenant's model on one route."""

    at: float = -math.inf  # When it was last checked.
    since: float = math.inf  # It had not changed between this time and that.
    retired_at: float = -math.inf  # Vectors up to this time are another model's.
    call: FlightCall | None = None  # The one that is checking it.
    # The last check failed. Until one succeeds, nobody waits for another's.
    in_trouble: bool = False

    def trusted_until(self, stored: Answer, plan: Plan) -> float:
        if stored.at <= self.retired_at:  # A former owner's may come after the others were dropped.
            return 0
        return max(stored.at, self.at if self.since <= stored.at else 0) + plan.trust_s

    @property
    def running(self) -> FlightCall | None:
        """The check to wait for, if there is one."""
        call = self.call
        is_live = call is not None and call.active and (call.wanted or call.running is not None)
        return call if is_live and not self.in_trouble else None

    def finds_a_change(self, *, stored: Answer, new: Answer, now: float) -> bool:
        """Take in the result of a check. If so, vectors up to `retired_at` must be dropped."""
        self.call, self.in_trouble = None, not new.reusable
        if self.in_trouble or stored.at <= self.retired_at:
            return False
        changed = not is_alike(stored.body, new.body)
        if changed:
            self.since, self.retired_at = now, math.nextafter(now, 0)
        elif not self.since <= stored.at <= self.at:
            self.since = stored.at
        self.at = now
        return changed


class ModelChecks:
    def __init__(self) -> None:
        self._checks: dict[tuple[str, str, str], ModelCheck] = {}

    def of(self, plan: Plan) -> ModelCheck:
        """Ask only for a model that has a stored vector, so that made-up names leave nothing."""
        name = plan.lane.tenant, plan.lane.route, plan.lane.model
        return self._checks.get(name) or self._checks.setdefault(name, ModelCheck())


def is_alike(stored: bytes, new: bytes) -> bool:
    if len(stored) != len(new):
        return False
    before = unpack(stored)
    return math.dist(before, unpack(new)) <= _NOISE * math.hypot(*before)
