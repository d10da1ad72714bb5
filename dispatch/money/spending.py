"""What a call costs, and whether the tenant and the route can still pay for it."""

from __future__ import annotations

from ...schemas.errors import Fault, fault
from ...schemas.settings.models import Tenant
from ...schemas.stored.control import budget_account
from ..call import Usage
from ..limits.quota import Quota
from .accounts import Accounts

# A request need not cap its answer, so some length must be assumed until the bill comes.
ASSUMED_OUTPUT_TOKENS = 1000
# Past this part of a worker's share of what is left, the others hear of each call at once.
_NEAR = 0.25


class Bill:
    """The accounts that one attempt is charged to, and what is held on them while it runs."""

    def __init__(
        self, accounts: Accounts, quota: Quota, tenant: str, rules: Tenant, now: float
    ) -> None:
        self._accounts, self._tenant, self._model = accounts, tenant, quota.step.model
        self._price = accounts.price(self._model)
        self._budget = budget_account(tenant, rules.budget_period, now)
        self._caps: dict[str, float] = {}
        if rules.budget_usd is not None:
            self._caps[self._budget] = rules.budget_usd
        if quota.limits.usd_per_day:
            self._caps[quota.account("usd", now)] = quota.limits.usd_per_day
        if self._price and not self._price.of(1, 1):
            self._caps.clear()
        self._held = 0.0

    def refusal(self) -> Fault | None:
        if self._caps and self._price is None:
            why = f"{self._model!r} has no entry in [prices], so its spend cannot be limited"
            return fault("forbidden", why)
        budget = self._caps.get(self._budget)
        if budget is not None and self._accounts.total(self._budget) >= budget:
            return fault("budget_exhausted", f"The budget of tenant {self._tenant} is spent")
        return None

    def must_wait(self) -> bool:
        """Whether the calls that are running, here or elsewhere, may use up what is left."""
        return self._share_used() >= 1 and not self.refusal()

    def _share_used(self) -> float:
        return max((self._accounts.share_used(*each) for each in self._caps.items()), default=0)

    def hold(self, most: Usage) -> None:
        if self._price and self._caps:
            self._held = self._price.of(*most)
            for account in self._caps:
                self._accounts.hold(account, self._held)
            self._accounts.urgent |= self._share_used() >= _NEAR

    def settle(self, usage: Usage | None) -> float:
        """Charge for the tokens in and out, or for nothing if the call was not billed."""
        usd = self._price.of(*usage) if self._price and usage else 0
        self._accounts.urgent |= self._share_used() >= _NEAR
        for account in self._caps:
            self._accounts.hold(account, -self._held)
        for account in {self._budget, *self._caps}:
            self._accounts.add(account, usd)
        return usd
