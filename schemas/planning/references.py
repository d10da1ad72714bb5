"""Which routes need to know who made each id, and what a plan must say for that to be checked.

A plan only lists the ids that its request names. A worker checks them before the call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ..dialects.state import Reference
from ..errors import Refusal
from ..settings.policy import Policy
from .plan import Plan

MAX_REFERENCES = 100_000  # Two for each request of the largest batch.
# Before a file's id, this names the proof that its requests were checked when it was uploaded.
BATCH_INPUT = "batch input "


class SharedAccounts:
    def __init__(self, policy: Policy) -> None:
        routes, tenants = policy.routes, policy.tenants.values()
        # On these, one tenant could otherwise read what another has stored.
        self.guarded = frozenset(
            name
            for name, route in routes.items()
            if not route.allow_state
            and (route.shares_account or sum(tenant.may_use(name) for tenant in tenants) > 1)
        )
        # Where a dialect has several routes, only a record can say which of them holds an id.
        counts = Counter(route.dialect for route in routes.values())
        several = {name for name, route in routes.items() if counts[route.dialect] > 1}
        self.tracked = self.guarded | several

    def note(self, plan: Plan, references: Iterable[Reference]) -> None:
        """Add what a request names to its plan. Raises Refusal for what no tenant can own."""
        plan.references = tuple(dict.fromkeys(references))
        plan.stateful |= bool(plan.references)
        if len(plan.references) > MAX_REFERENCES:
            raise Refusal("too_large", f"The request names over {MAX_REFERENCES:,} stored things")
        if plan.lane.route in self.guarded:
            for reference in plan.references:
                if not reference.id:
                    raise not_owned(reference)


def not_owned(reference: Reference) -> Refusal:
    """The same for another tenant's id as for one that does not exist."""
    what = "what this tenant has not made through Carpool" if reference.id else "state"
    why = f"{reference.field} refers to {what}, in an account that tenants share; see allow_state"
    return Refusal("forbidden", why)
