"""A worker's quotas with their queues, kept in step with the other workers through `control`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

from ..schemas.control import Cluster, QuotaReport, Report
from ..schemas.settings import Settings
from .accounts import Accounts
from .call import Step
from .queue import C, FairQueue
from .quota import Quota

# Callers choose model names, so quotas that nobody uses must not pile up.
_FORGET_S = 600


@dataclass(slots=True, eq=False)
class Gate(Generic[C]):
    """A quota, and the calls that wait for it."""

    quota: Quota
    queue: FairQueue[C]
    told_until: float = 0  # The waiting calls know of a delay up to this time.
    said_waiting: bool = False  # In our last report.
    swept_at: float = 0
    batches: int = 0  # Embedding calls that are running.


class Quotas(Generic[C]):
    def __init__(
        self, settings: Settings, cluster: Cluster, worker: str, on_unwanted: Callable[[C], None]
    ) -> None:
        self.accounts = Accounts(settings, cluster, worker)
        self._routes = settings.routes
        self._cluster, self._worker, self._on_unwanted = cluster, worker, on_unwanted
        self._gates: dict[Step, Gate[C]] = {}
        self._before: dict[str, dict[Step, QuotaReport]] = {}

    def __iter__(self) -> Iterator[Gate[C]]:
        return iter(list(self._gates.values()))

    def gate(self, step: Step, now: float) -> Gate[C]:
        if (gate := self._gates.get(step)) is None:
            quota = Quota(step, self._routes[step.route], self.accounts, self._worker, now)
            gate = self._gates[step] = Gate(quota, FairQueue(self._on_unwanted))
            self._update(quota, False, now)
        return gate

    def reports(self, now: float) -> list[QuotaReport]:
        for step, gate in list(self._gates.items()):
            quota = gate.quota
            idle_s = now - max(quota.used_at, quota.paused_until)
            if idle_s > _FORGET_S and not gate.queue.size and not quota.running:
                del self._gates[step]
            gate.said_waiting = bool(gate.queue.size)
        return [gate.quota.report(gate.queue.size, now) for gate in self._gates.values()]

    def hear(self, report: Report, echo: bool, now: float) -> None:
        """Take in a report that has just been folded into the cluster's state."""
        if report.worker != self._worker:
            # What a worker used before we first heard of it is long past.
            after = _by_step(report)
            before = self._before.get(report.worker, after)
            self._before[report.worker] = after
            for step, used in after.items():
                if step.route in self._routes and used != before.get(step):
                    self.gate(step, now).quota.charge(before.get(step), used, now)
        for gate in self._gates.values():
            self._update(gate.quota, echo, now)

    def _update(self, quota: Quota, echo: bool, now: float) -> None:
        live = [each for each in self._cluster.workers(now) if each.worker != self._worker]
        others = {each.worker: used for each in live if (used := _by_step(each).get(quota.step))}
        quota.hear(others, len(live) + 1, echo, now)


def _by_step(report: Report) -> dict[Step, QuotaReport]:
    return {Step(each.route, each.model): each for each in report.quotas}
