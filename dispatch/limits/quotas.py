"""A worker's quotas with their queues, kept in step with the other workers through `control`."""

from __future__ import annotations

from asyncio import TimerHandle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

from ...schemas.settings.models import Settings
from ...schemas.stored.control import Cluster, QuotaReport, Report
from ..call import Step
from ..money.accounts import Accounts
from .queue import C, FairQueue
from .quota import Quota

# Callers choose model names, so quotas that nobody uses must not pile up.
_FORGET_S = 600


@dataclass(slots=True, eq=False)
class QuotaQueue(Generic[C]):
    """A quota, and the calls that wait for it."""

    quota: Quota
    queue: FairQueue[C]
    due: bool = False  # It will be looked at on this turn of the loop.
    timer: TimerHandle | None = None
    told_until: float = 0  # The waiting calls know of a delay up to this time.
    swept_at: float = 0
    batches: int = 0  # Embedding calls that are running.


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
        self._gates: dict[Step, QuotaQueue[C]] = {}
        self._charged: dict[str, dict[Step, QuotaReport]] = {}  # By worker.

    def __iter__(self) -> Iterator[QuotaQueue[C]]:
        return iter(list(self._gates.values()))

    def gate(self, step: Step, now: float) -> QuotaQueue[C]:
        if (gate := self._gates.get(step)) is None:
            quota = Quota(
                step=step,
                route=self._routes[step.route],
                accounts=self.accounts,
                worker=self._worker,
                now=now,
            )
            queue = FairQueue(self._on_unwanted, self._max_priorities)
            gate = self._gates[step] = QuotaQueue(quota, queue)
            self._update([gate], False, now)
        return gate

    def reports(self, starting: bool, now: float) -> list[QuotaReport]:
        for step, gate in list(self._gates.items()):
            quota = gate.quota
            idle_s = now - max(quota.used_at, quota.paused_until)
            if idle_s > _FORGET_S and not gate.queue.size and not quota.running:
                del self._gates[step]
        return [gate.quota.report(gate.queue.size, starting, now) for gate in self._gates.values()]

    def hear(self, report: Report, echo: bool, now: float) -> None:
        """Take in a report that has just been folded into the cluster's state."""
        if report.worker != self._worker:
            # What a worker used before we first heard of it is long past.
            after = _by_step(report)
            before = self._charged.get(report.worker, after)
            self._charged[report.worker] = after
            for step, used in after.items():
                if step.route in self._routes and _counts(used) != _counts(before.get(step)):
                    self.gate(step, now).quota.charge(before.get(step), used, now)
        self._update(list(self._gates.values()), echo, now)

    def _update(self, gates: list[QuotaQueue[C]], echo: bool, now: float) -> None:
        live = {
            each.worker: _by_step(each)
            for each in self._cluster.workers(now)
            if each.worker != self._worker
        }
        self._charged = {name: self._charged.get(name, used) for name, used in live.items()}
        for gate in gates:
            step = gate.quota.step
            others = {name: used[step] for name, used in live.items() if step in used}
            gate.quota.hear(others, len(live) + 1, echo, now)


def _by_step(report: Report) -> dict[Step, QuotaReport]:
    return {Step(each.route, each.model): each for each in report.quotas}


def _counts(used: QuotaReport | None) -> tuple[int, int, int]:
    return (used.calls, used.tokens, used.refusals) if used else (0, 0, 0)
