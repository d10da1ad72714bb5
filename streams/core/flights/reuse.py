"""For how long a later request under a flight's key is given that flight's answer."""

from __future__ import annotations

from ....schemas.settings.fields import DAY_S
from ....schemas.stored.answer import Answer
from ....schemas.stored.cache import MIN_STAY_S
from .flight import Flight

_NEVER_RAN = ("provider_unavailable", "provider_auth", "shed", "unavailable")


def reusable_s(flight: Flight, answer: Answer) -> float:
    plan, code = flight.plan, answer.error and answer.error.code
    if plan.resolved.options.job or (code == "outcome_unknown" and not flight.shared):
        return DAY_S
    if plan.changes_state:
        return 0 if code and (answer.http_status < 500 or code in _NEVER_RAN) else DAY_S
    if plan.resolved.ticket:
        # A retry is free to try again only if the first was not paid for.
        return DAY_S if code is None else 0
    if not flight.shared:
        return 0 if code else MIN_STAY_S  # Only the very same request can find it.
    return flight.ttl_s if answer.reusable else 0
