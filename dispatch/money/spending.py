"""What a call costs, and whether the tenant and the route can still pay for it."""

from __future__ import annotations

from ...schemas.errors import Fault, fault
from ...schemas.settings.prices import Price
from ...schemas.settings.tenants import Tenant
from ...schemas.stored.control import budget_account
from ..call import Usage
from ..limits.quota import Quota
from .accounts import NEAR_CAP, Accounts

# A request need not cap its answer, so some length must be assumed until the bill comes.
ASSUMED_OUTPUT_TOKENS = 1000


def is_free(price: Price) -> bool:
    return not price.of(tokens_in=1, tokens_out=1)


class Bill:
    """The accounts that one attempt is charged to, and what is held on them while it runs."""

    def __init__(
        self, *, accounts: Accounts, quota: Quota, tenant: str, rules: Tenant, now: float
    ) -> None:
        self._accounts = accounts
        self._tenant = tenant
        self._model = quota.step.model
        self._price = accounts.price(self._model)
        self._budget_account = budget_account(tenant, rules.budget_period, now)
        self._caps: dict[str, float] = {}  # In dollars, by account.
        if rules.budget_usd is not None:
            self._caps[self._budget_account] = rules.budget_usd
        if quota.limits.usd_per_day:
            self._caps[quota.account("usd", now)] = quota.limits.usd_per_day
        if self._price and is_free(self._price):
            self._caps.clear()
        self._held_usd = 0.0

    def refusal(self) -> Fault | None:
        """Why the attempt may not be made, however long it waits."""
        if self._caps and self._price is None:
            why = f"{self._model!r} has no entry in [prices], so its spend cannot be limited"
            return fault("forbidden", why)
        budget = self._caps.get(self._budget_account)
        if budget is not None and self._accounts.total(self._budget_account) >= budget:
            return fault("budget_exhausted", f"The budget of tenant {self._tenant} is spent")
        return None

    def must_wait(self) -> bool:
        """Whether the calls that are running, here or elsewhere, may use up what is left."""
        return self._share_used() >= 1 and not self.refusal()

    def _cost(self, usage: Usage) -> float:
        tokens_in, tokens_out = usage
        return self._price.of(tokens_in, tokens_out) if self._price else 0

    def _share_used(self) -> float:
        shares = (self._accounts.share_used(account, cap) for account, cap in self._caps.items())
        return max(shares, default=0)

    def hold(self, most: Usage) -> None:
        """Set aside what the attempt may cost, until `settle`."""
        if self._price and self._caps:
            self._held_usd = self._cost(most)
            for account, cap in self._caps.items():
                self._accounts.hold(account, self._held_usd, cap=cap)
            self._accounts.urgent |= self._share_used() >= NEAR_CAP

    def settle(self, usage: Usage | None) -> float:
        """Release the hold, and charge and return the cost. None: the call was not billed."""
        usd = self._cost(usage) if usage else 0
        self._accounts.urgent |= self._share_used() >= NEAR_CAP
        for account, cap in self._caps.items():
            self._accounts.hold(account, -self._held_usd, cap=cap)
        for account in {self._budget_account, *self._caps}:
            self._accounts.add(account, usd)
        return usd
