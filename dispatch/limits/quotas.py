"""A worker's quotas with their queues, kept in step with the other workers through `control`."""

from __future__ import annotations

import math
from asyncio import TimerHandle
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic

from ...schemas.settings.models import Settings
from ...schemas.stored.control import Cluster, Lessons, QuotaReport, Report, Trouble
from ...schemas.stored.lessons import Lesson
from ..call import C, Step
from ..money.accounts import Accounts
from ..routing import pool_mates
from .health import Health
from .lessons import LessonBook
from .queue import FairQueue
from .quota import Quota
from .tenants import TenantMeters

# Callers choose model names, so quotas that nobody uses must not pile up.
_FORGET_S = 600
_MAX_IDLE = 200
# A report must fit in one Kafka record, whatever the names in it.
_MAX_REPORTED = 400
# How llama.cpp and Ollama, which have few slots, sign their lists of models.
_QUEUEING_SERVERS = ("llamacpp", "library")


@dataclass(slots=True, eq=False)
class QuotaQueue(Generic[C]):
    """A quota, and the calls that wait for it."""

    quota: Quota
    queue: FairQueue[C]
    mates: list[Step]  # The same model on the other routes of its pool.
    health: Health = field(default_factory=Health)
    recalled: Lesson | None = None  # The stored lesson that its quota last took in.
    queued_at: float = 0  # When a call last joined it.
    gathers_until: float = 0  # Its next batch waits until then for more inputs.
    shunned_until: float = 0  # It has refused its key or model, so its pool passes it over.
    woken: bool = False  # It will be looked at on this turn of the loop.
    timer: TimerHandle | None = None  # For when its next call may start.
    delay_reported_until: float = 0  # The waiting calls know of a delay up to this time.
    outage_reported_at: float = 0
    running_batches: int = 0  # Of embeddings.
    probe_is_due: bool = False  # A call of Carpool's own waits for its turn, outside the queue.


class Quotas(Generic[C]):
    def __init__(
        self, settings: Settings, cluster: Cluster, worker: str, on_unwanted: Callable[[C], None]
    ) -> None:
        self.accounts = Accounts(settings, cluster, worker)
        self.tenants = TenantMeters(settings.tenants, worker)
        self._max_priorities: dict[str, int] = {}
        self._cluster, self._worker, self._on_unwanted = cluster, worker, on_unwanted
        self._queues: dict[Step, QuotaQueue[C]] = {}
        # By worker: the counts that have been charged to our copies of the quotas.
        self._charged: dict[str, dict[Step, QuotaReport]] = {}
        self._take_settings(settings)

    def _take_settings(self, settings: Settings) -> None:
        self._book = LessonBook(settings.routes, self._cluster)
        self._settings, self._routes = settings, settings.routes
        self._max_priorities.clear()  # Every queue has this very dictionary.
        for name, tenant in settings.tenants.items():
            if "max_priority" in tenant.model_fields_set:
                self._max_priorities[name] = tenant.max_priority

    def reconfigure(self, settings: Settings, now: float) -> None:
        """A route that leads elsewhere gets new quotas, so its calls must be queued again."""
        self._take_settings(settings)
        self.accounts.reconfigure(settings)
        self.tenants.reconfigure(settings.tenants, now)
        for step, each in list(self._queues.items()):
            route = settings.routes[step.route]
            if route.identity == each.quota.route.identity:
                each.quota.reconfigure(route, now)
                each.mates = pool_mates(settings, step)
            else:
                each.mates = []
                del self._queues[step]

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
            listed = self._cluster.catalogues.get(step.route, {}).values()
            quota.parallelism.known_to_queue = any(
                model.get("owned_by") in _QUEUEING_SERVERS for model in listed
            )
            mates = pool_mates(self._settings, step)
            quota_queue = self._queues[step] = QuotaQueue(quota=quota, queue=queue, mates=mates)
            self._update([quota_queue], echo=False, now=now)
        return quota_queue

    def find(self, step: Step) -> QuotaQueue[C] | None:
        return self._queues.get(step)

    def trouble(self, quota_queue: QuotaQueue[C], now: float) -> Trouble | None:
        waiting = self.waiting(quota_queue, now)
        return quota_queue.health.trouble(quota_queue.quota, waiting=waiting, now=now)

    def mates(self, quota_queue: QuotaQueue[C]) -> list[QuotaQueue[C]]:
        return [self._queues[step] for step in quota_queue.mates if step in self._queues]

    def waiting(self, quota_queue: QuotaQueue[C], now: float) -> int:
        """The calls that wait for this quota alone to let them start, its pool's included."""
        queue = quota_queue.queue
        waiting = queue.size + quota_queue.probe_is_due
        if quota_queue.mates:
            waiting += sum(mate.queue.movable for mate in self.mates(quota_queue))
        for tenant in queue.tenants if self.tenants.meters else ():
            if self.tenants.ready_at(tenant, now) > now:
                waiting -= queue.by_tenant[tenant]
        return waiting

    def next_tenant_ready_at(self, quota_queue: QuotaQueue[C], now: float) -> float:
        """When a tenant that waits for its own rate, here or elsewhere in the pool, may go."""
        queues = (quota_queue, *self.mates(quota_queue)) if self.tenants.meters else ()
        times = (self.tenants.ready_at(name, now) for each in queues for name in each.queue.tenants)
        return min((at for at in times if at > now), default=math.inf)

    def has_news(self, quota_queue: QuotaQueue[C], now: float) -> bool:
        """Whether the cluster should hear from us before the next heartbeat."""
        if quota_queue.quota.has_news(self.waiting(quota_queue, now), now):
            return True
        meters = self.tenants.meters
        # Only those that have had a call here, so that idle tenants cost nothing.
        if not meters or not (limited := meters.keys() & quota_queue.queue.by_tenant.keys()):
            return False
        waiting = self.waiting_by_tenant()
        return any(meters[name].has_news(waiting[name], now) for name in limited)

    def waiting_by_tenant(self) -> Counter[str]:
        waiting = Counter[str]()
        for quota_queue in self._queues.values():
            if quota_queue.queue.size:
                waiting.update(quota_queue.queue.by_tenant)
        return waiting

    def describe(self, report: Report, *, starting: bool) -> list[Lessons]:
        """Add our use of each limit. A worker that is not `starting` calls claims no share.

        Returns what has been learnt, which must be published too.
        """
        now = report.at
        self._forget_idle(now)
        ranked = list(self._queues.values())
        if len(ranked) > _MAX_REPORTED:
            ranked.sort(key=_report_rank)
        report.quotas = []
        for rank, each in enumerate(ranked):
            # A claim that the others do not hear of must not be used.
            is_told = rank < _MAX_REPORTED
            used = each.quota.report(self.waiting(each, now), starting and is_told, now)
            used.queued = each.queue.size if each.queue.size != used.waiting else None
            used.trouble, used.answered_at = self.trouble(each, now), each.health.answered_at
            if is_told:
                report.quotas.append(used)
        waiting = self.waiting_by_tenant()
        report.queued = +waiting
        if self.tenants.meters:
            report.tenants = self.tenants.reports(waiting, starting=starting, now=now)
        return list(self._book.changes((each.quota for each in ranked), now))

    def _forget_idle(self, now: float) -> None:
        """If there are too many, models that have never answered go first, and then the oldest."""
        idle = [
            each.quota
            for each in self._queues.values()
            if not (each.queue.size or each.quota.running or self.waiting(each, now))
        ]
        idle.sort(key=lambda quota: (quota.has_answered, quota.idle_since), reverse=True)
        for rank, quota in enumerate(idle):
            if rank >= _MAX_IDLE or now - quota.idle_since > _FORGET_S:
                del self._queues[quota.step]

    def hear(self, report: Report, *, echo: bool, now: float) -> None:
        """Take in a report that has just been folded into the cluster's state."""
        if report.worker != self._worker:
            self.accounts.hear_others()
            # What a worker used before we first heard of it is long past.
            after = _by_step(report)
            before = self._charged.get(report.worker, after)
            self._charged[report.worker] = after
            for step, used in after.items():
                earlier = before.get(step)
                if earlier is None or used.calls < earlier.calls:
                    earlier = QuotaReport(route=step.route, model=step.model)
                if step.route in self._routes and _counts(used) != _counts(earlier):
                    self.queue_for(step, now).quota.charge(earlier, used, now)
        self._update(list(self._queues.values()), echo=echo, now=now)
        if self.tenants.meters:
            self.tenants.hear(self._others(now), echo=echo, now=now)

    def _others(self, now: float) -> list[Report]:
        return [each for each in self._cluster.workers(now) if each.worker != self._worker]

    def _update(self, quota_queues: list[QuotaQueue[C]], *, echo: bool, now: float) -> None:
        """Tell these quotas what the other live workers last reported."""
        live = {each.worker: _by_step(each) for each in self._others(now)}
        self._charged = {name: self._charged.get(name, used) for name, used in live.items()}
        for quota_queue in quota_queues:
            step = quota_queue.quota.step
            lesson = self._book.find(step, now)
            if lesson and lesson is not quota_queue.recalled:
                quota_queue.recalled = lesson
                quota_queue.quota.recall(lesson, now)
            others = {name: used[step] for name, used in live.items() if step in used}
            quota_queue.quota.hear(others, len(live) + 1, echo, now)


def _report_rank(quota_queue: QuotaQueue[C]) -> tuple[bool, bool, bool]:
    quota = quota_queue.quota
    return not quota.has_answered, not quota.running, not quota_queue.queue.size


def _by_step(report: Report) -> dict[Step, QuotaReport]:
    return {Step(route=each.route, model=each.model): each for each in report.quotas}


def _counts(used: QuotaReport) -> tuple[int, int, int]:
    return (used.calls, used.tokens, used.refusals)
