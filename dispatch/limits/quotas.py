"""A worker's quotas with their queues, kept in step with the other workers through `control`."""

from __future__ import annotations

from asyncio import TimerHandle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

from ...schemas.settings.models import Settings
from ...schemas.stored.control import Cluster, QuotaReport, Report
from ..call import C, Step
from ..money.accounts import Accounts
from .queue import FairQueue
from .quota import Quota

# Callers choose model names, so quotas that nobody uses must not pile up.
_FORGET_S = 600
_MAX_IDLE = 200
# A report must fit in one Kafka record, whatever the names in it.
_MAX_REPORTED = 400


@dataclass(slots=True, eq=False)
class QuotaQueue(Generic[C]):
    """A quota, and the calls that wait for it."""

    quota: Quota
    queue: FairQueue[C]
    woken: bool = False  # It will be looked at on this turn of the loop.
    timer: TimerHandle | None = None  # For when its next call may start.
    delay_reported_until: float = 0  # The waiting calls know of a delay up to this time.
    outage_reported_at: float = 0
    running_batches: int = 0  # Of embeddings.
    probe_is_due: bool = False  # A call of Carpool's own waits for its turn, outside the queue.

    @property
    def waiting(self) -> int:
        return self.queue.size + self.probe_is_due


class Quotas(Generic[C]):
    def __init__(
        self, settings: Settings, cluster: Cluster, worker: str, on_unwanted: Callable[[C], None]
    ) -> None:
        self.accounts = Accounts(settings, cluster, worker)
        self._routes = settings.routes
        self._max_priorities = {
            name: tenant.max_priority
            for name, tenant in settings.tenants.items()
            if "max_priority" in tenant.model_fields_set
        }
        self._cluster, self._worker, self._on_unwanted = cluster, worker, on_unwanted
        self._queues: dict[Step, QuotaQueue[C]] = {}
        # By worker: the counts that have been charged to our copies of the quotas.
        self._charged: dict[str, dict[Step, QuotaReport]] = {}

    def __iter__(self) -> Iterator[QuotaQueue[C]]:
        return iter(list(self._queues.values()))

    def queue_for(self, step: Step, now: float) -> QuotaQueue[C]:
        """It is made on first use."""
        quota_queue = self._queues.get(step)
        if quota_queue is None:
            quota = Quota(
                step=step,
                route=self._routes[step.route],
                accounts=self.accounts,
                worker=self._worker,
                now=now,
            )
            queue = FairQueue(on_unwanted=self._on_unwanted, max_priorities=self._max_priorities)
            quota_queue = self._queues[step] = QuotaQueue(quota=quota, queue=queue)
            self._update([quota_queue], echo=False, now=now)
        return quota_queue

    def reports(self, *, starting: bool, now: float) -> list[QuotaReport]:
        """Our use of each quota. A worker that is not `starting` calls claims no share."""
        self._forget_idle(now)
        ranked = list(self._queues.values())
        if len(ranked) > _MAX_REPORTED:
            ranked.sort(key=_report_rank)
        for left_out in ranked[_MAX_REPORTED:]:
            # A claim that the others do not hear of must not be used.
            left_out.quota.report(left_out.waiting, starting=False, now=now)
        return [each.quota.report(each.waiting, starting, now) for each in ranked[:_MAX_REPORTED]]

    def _forget_idle(self, now: float) -> None:
        """If there are too many, models that have never answered go first, and then the oldest."""
        queues = self._queues.values()
        idle = [each.quota for each in queues if not each.waiting and not each.quota.running]
        idle.sort(key=lambda quota: (quota.has_answered, quota.idle_since), reverse=True)
        for rank, quota in enumerate(idle):
            if rank >= _MAX_IDLE or now - quota.idle_since > _FORGET_S:
                del self._queues[quota.step]

    def hear(self, report: Report, *, echo: bool, now: float) -> None:
        """Take in a report that has just been folded into the cluster's state."""
        if report.worker != self._worker:
            # What a worker used before we first heard of it is long past.
            after = _by_step(report)
            before = self._charged.get(report.worker, after)
            self._charged[report.worker] = after
            for step, used in after.items():
                if step.route in self._routes and _counts(used) != _counts(before.get(step)):
                    self.queue_for(step, now).quota.charge(before.get(step), used, now)
        self._update(list(self._queues.values()), echo=echo, now=now)

    def _update(self, quota_queues: list[QuotaQueue[C]], *, echo: bool, now: float) -> None:
        """Tell these quotas what the other live workers last reported."""
        live = {
            each.worker: _by_step(each)
            for each in self._cluster.workers(now)
            if each.worker != self._worker
        }
        self._charged = {name: self._charged.get(name, used) for name, used in live.items()}
        for quota_queue in quota_queues:
            step = quota_queue.quota.step
            others = {name: used[step] for name, used in live.items() if step in used}
            quota_queue.quota.hear(others, len(live) + 1, echo, now)


def _report_rank(quota_queue: QuotaQueue[C]) -> tuple[bool, bool, bool]:
    quota = quota_queue.quota
    return not quota.has_answered, not quota.running, not quota_queue.waiting


def _by_step(report: Report) -> dict[Step, QuotaReport]:
    return {Step(route=each.route, model=each.model): each for each in report.quotas}


def _counts(used: QuotaReport | None) -> tuple[int, int, int]:
    return (used.calls, used.tokens, used.refusals) if used else (0, 0, 0)
