"""What the discounts need of the dispatcher. Settings may change, so they are asked for anew."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Generic

from ...schemas.settings.models import Settings
from ...schemas.stored.control import Cluster
from ..call import C, Owner, Step
from ..contracts.checkers import Checkers
from ..limits.quota import Quota
from ..limits.quotas import Quotas
from ..money.spending import Bill
from ..placement import Placement
from ..provider.client import Provider
from ..provider.memory import AnswerMemory


async def never_durable() -> bool:
    """For an owner with no journal, whose calls go in no batch."""
    return False


@dataclass(slots=True, kw_only=True)
class Surroundings(Generic[C]):
    worker: str
    cluster: Cluster
    owner: Owner[C]
    quotas: Quotas[C]
    placement: Placement[C]
    providers: Mapping[str, Provider]
    memory: AnswerMemory
    checkers: Checkers
    clock: Callable[[], float]
    checkpoint: Callable[[], Awaitable[bool]]  # True once the journal is durable, and still ours.

    @property
    def settings(self) -> Settings:
        return self.placement.settings

    def quota(self, step: Step) -> Quota:
        return self.quotas.queue_for(step, self.clock()).quota

    def bill(self, step: Step, tenant: str) -> Bill:
        return Bill(
            accounts=self.quotas.accounts,
            quota=self.quota(step),
            tenant=tenant,
            rules=self.settings.all_tenants[tenant],
            now=self.clock(),
        )

    def expected_s(self, call: C) -> float:
        """About how long it would take as an ordinary call, if it were queued now."""
        return self.placement.wait_s(call, self.quotas.queue_for(call.step, self.clock()))

    def is_backlogged(self, call: C) -> bool:
        return self.quotas.queue_for(call.step, self.clock()).queue.size > 0

    def quota_s_per_token(self, like: C) -> float:
        """How much of the limits' time ordinary calls like this one take, by their estimates."""
        quota, plan = self.quota(like.step), like.plan
        tokens = max(1, plan.tokens)
        if plan.batch_key:
            tokens = int(min(quota.batch_limits.inputs * tokens, quota.batch_limits.tokens)) or 1
        per_s = quota.throughput(tokens)
        if meter := self.quotas.tenants.meters.get(plan.lane.tenant):
            per_s = min(per_s, meter.calls_per_s(tokens))
        return 1 / (per_s * tokens)
