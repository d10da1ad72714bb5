"""What a call costs, and whether the tenant and the route can still pay for it."""

from __future__ import annotations

from ...schemas.errors import Fault, fault
from ...schemas.settings.prices import Price, Usage
from ...schemas.settings.tenants import Tenant
from ...schemas.stored.account_names import budget_account
from ...schemas.stored.audit import Attempt
from ..limits.quota import Quota
from .accounts import NEAR_CAP, Accounts
from .list_prices import list_price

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
        self._budget_account = budget_account(tenant, rules.budget_period, now)
        self._caps: dict[str, float] = {}  # In dollars, by account.
        if rules.budget_usd is not None:
            self._caps[self._budget_account] = rules.budget_usd
        if quota.limits.usd_per_day:
            self._caps[quota.account("usd", now)] = quota.limits.usd_per_day
        self.price = accounts.price(self._model)
        # A list price may be out of date or leave fees out, so no limit rests on one.
        if self.price is None and not self._caps:
            self.price = list_price(quota.route.base_url, self._model, now)
        if self.price and is_free(self.price):
            self._caps.clear()
        self._held_usd = 0.0

    def refusal(self) -> Fault | None:
        """Why the attempt may not be made, however long it waits."""
        if self._caps and self.price is None:
            why = f"{self._model!r} has no entry in [prices], so its spend cannot be limited"
            return fault("forbidden", why)
        budget = self._caps.get(self._budget_account)
        if budget is not None and self._accounts.total(self._budget_account) >= budget:
            return fault("budget_exhausted", f"The budget of tenant {self._tenant} is spent")
        return None

    def must_wait(self) -> bool:
        """Whether the calls that are running, here or elsewhere, may use up what is left."""
        return self._share_used() >= 1 and not self.refusal()

    def may_hold_for_long(self) -> bool:
        """Whether under half of what is left is held. The rest is for calls that cannot wait."""
        accounts = self._accounts
        return all(
            2 * accounts.all_held(account) < cap - accounts.total(account)
            for account, cap in self._caps.items()
        )

    def _cost(self, usage: Usage) -> float:
        return self.price.cost(usage) if self.price else 0

    def _share_used(self) -> float:
        shares = (self._accounts.share_used(account, cap) for account, cap in self._caps.items())
        return max(shares, default=0)

    def hold(self, most: Usage) -> None:
        """Set aside what the attempt may cost, until `settle`. A batch does so for each row."""
        if self.price and self._caps:
            self._held_usd += (usd := self._cost(most))
            for account, cap in self._caps.items():
                self._accounts.hold(account, usd, cap=cap)
            self._accounts.urgent |= self._share_used() >= NEAR_CAP

    def settle(self, usage: Usage | None) -> float:
        """Release the hold, and charge and return the cost. None: the call was not billed."""
        usd = self._cost(usage) if usage else 0
        self._accounts.urgent |= self._share_used() >= NEAR_CAP
        for account, cap in self._caps.items():
            self._accounts.hold(account, -self._held_usd, cap=cap)
        self._held_usd = 0
        for account in {self._budget_account, *self._caps}:
            self._accounts.add(account, usd)
        return usd


def itemise(record: Attempt, usage: Usage, bill: Bill | None) -> None:
    """Write down how an attempt was billed, and what each discount saved."""
    record.tokens_cached, record.tokens_written = usage.cached, usage.written
    price = bill.price if bill else None
    record.estimated, record.unpriced = usage.estimated, price is None
    record.tier = usage.tier if usage.tier in ("flex", "batch", "priority") else ""
    if price:
        record.tier_factor = price.factor(usage.tier)
        record.merged_usd = record.merged_calls * price.call
        if usage.cached or usage.written:
            ordinary = usage._replace(tier="")
            uncached = ordinary._replace(cached=0, written=0, written_1h=0)
            record.prefix_usd = price.cost(uncached) - price.cost(ordinary)
