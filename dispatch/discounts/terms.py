"""Asking for a discount in one attempt, and telling when the provider has declined it."""

from __future__ import annotations

import re
from typing import NamedTuple

from msgspec.structs import replace

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.values import error_in
from ...schemas.planning.plan import Plan
from ..call import Call, Result
from ..limits.quota import Quota

_NAMES_FLEX = re.compile(r"flex|service.?tier", re.IGNORECASE)
_NO_CAPACITY = re.compile(r"flex|resource.unavailable|capacity", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"rate.limit|quota", re.IGNORECASE)
_BUSY_STATUSES = (408, 498, 503)


class Terms(NamedTuple):
    """What one attempt asks for."""

    marks: tuple[int, ...] = ()
    flex: bool = False
    usual_tier: bool = False  # It names the ordinary tier, since the account's default may be flex.

    @classmethod
    def of(cls, call: Call, quota: Quota) -> Terms:
        """Another model, or a route without the discount, is sent the request as it came."""
        deal, route = call.scheduling.deal, quota.route
        if deal is None or quota.step.model != call.plan.lane.model:
            return cls()
        has_flex = "flex" in route.tiers
        is_own = quota.step.route == call.plan.lane.route or bool(route.pool)
        return cls(
            marks=deal.marks if is_own and route.share_prefixes else (),
            flex=deal.flex and has_flex,
            usual_tier=deal.fell_back and has_flex,
        )

    def applied_to(self, plan: Plan) -> Plan:
        if not any(self):
            return plan
        endpoint = plan.target.generation

        def change(body: Json) -> None:
            blocks = endpoint.blocks(body) if self.marks else []
            for index in self.marks:
                endpoint.mark(blocks[index])
            if tier := "flex" if self.flex else self.usual_tier and endpoint.usual_tier:
                body[endpoint.tier_fields[0]] = tier

        return replace(plan, body=fingerprint.rewritten(plan.body, change))

    def are_declined(self, result: Result) -> bool:
        """Whether the failure may be due to the asking, and so says nothing of the route."""
        if result.answer.error is None or result.model_answered or result.kind == "unsent":
            return False
        if self.flex and (lacks_capacity(result) or result.kind == "failed"):
            return True
        is_bad_request = result.kind == "rejected" and result.status in (400, 403, 422)
        return is_bad_request and (self.flex or bool(self.marks))


def lacks_capacity(result: Result) -> bool:
    """For a flex call: whether it may be admitted later, and is no sign of a spent quota."""
    error = str(error_in(result.answer.body))
    if result.status in _BUSY_STATUSES:
        return True
    if result.status == 429 and not _RATE_LIMIT.search(error):
        return True
    return result.status in (200, 429) and bool(_NO_CAPACITY.search(error))


def blames_flex(result: Result) -> bool:
    return bool(_NAMES_FLEX.search(str(error_in(result.answer.body))))
