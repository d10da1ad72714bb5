"""What a call costs, and whether the tenant and the route can still pay for it."""

from __future__ import annotations

from ..schemas.control import budget_account
from ..schemas.errors import Fault, fault
from ..schemas.plan import Plan
from ..schemas.settings import Settings
from .accounts import Accounts
from .quota import Quota

# A request need not cap its answer, so some length must be assumed until the bill comes.
_ASSUMED_OUTPUT_TOKENS = 1000


class Bill:
    """The accounts that one attempt is charged to, and what is held on them while it runs."""

    def __init__(
        self, settings: Settings, accounts: Accounts, quota: Quota, plan: Plan, now: float
    ) -> None:
        self._accounts = accounts
        self._tenant = tenant = plan.lane.tenant
        self._model = quota.step.model
        self._generates = not plan.batch
        self.price = accounts.price(self._model)
        rules = settings.all_tenants[tenant]
        self._budget = budget_account(tenant, rules.budget_period, now)
        self._caps = {self._budget: rules.budget_usd}
        if quota.limits.usd_per_day:
            self._caps[quota.account("usd", now)] = quota.limits.usd_per_day
        self._held = 0.0

    def refusal(self) -> Fault | None:
        if self.price is None:
            if any(cap is not None for cap in self._caps.values()):
                why = f"{self._model!r} has no entry in [prices], so its spend cannot be limited"
                return fault("forbidden", why)
            return None
        budget = self._caps[self._budget]
        if (
            budget is not None
            and self.price.of(1, 1)
            and self._accounts.total(self._budget) >= budget
        ):
            return fault("budget_exhausted", f"The budget of tenant {self._tenant} is spent")
        return None

    def must_wait(self) -> bool:
        """Whether the calls that are running may use up what is left."""
        accounts = self._accounts
        return any(
            accounts.reserved[account] > 1e-12
            and accounts.total(account) + accounts.reserved[account] >= cap
            for account, cap in self._caps.items()
            if cap is not None
        )

    def hold(self, tokens: int) -> None:
        if self.price:
            self._held = self.price.of(tokens, self._generates * _ASSUMED_OUTPUT_TOKENS)
            for account in self._caps:
                self._accounts.reserved[account] += self._held

    def settle(self, usage: tuple[int, int] | None) -> float:
        """Charge for the tokens in and out, or for nothing if the call was not billed."""
        usd = self.price.of(*usage) if self.price and usage else 0
        for account in self._caps:
            self._accounts.reserved[account] -= self._held
            self._accounts.add(account, usd)
        return usd
