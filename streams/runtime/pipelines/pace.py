"""When a feeder may send more. A backlog must stay in the source topic, and not in `requests`."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping

from ....schemas.sources.topic import TopicRenderer
from ....schemas.stored.control import Cluster, Report
from ....transport.outbox import Outbox
from ...core.recovery.holdings import Holdings
from ...core.sources.entity import lane_of_source
from ...core.sources.refusals import Refused
from ...core.state.lanes import Unready, stored_form

# The steps that other requests may find ahead of them. Another worker's progress shows only at
# its checkpoints, so it is given more.
_STEPS_HERE, _STEPS_ELSEWHERE = 1, 8
_MAX_PARKED_ELSEWHERE = 1000
# Fewer may each have a reason of their own, and must not stop the other keys.
_MAX_REFUSED = 100
_POLL_S, _COMMITS_POLL_S = 0.01, 0.05

Offsets = Mapping[int, int]  # By partition of `requests`.


def refused_in(holdings: Holdings, source: str) -> list[Refused]:
    """`source` is a `Source.name`."""
    found = (each.deliveries.refusals.by_source.get(source) for each in holdings.held.values())
    return [each for each in found if each]


class Pace:
    def __init__(
        self,
        renderer: TopicRenderer,
        *,
        partitions: int,
        holdings: Holdings,
        cluster: Cluster,
        outbox: Outbox,
    ) -> None:
        self._holdings, self._cluster, self._outbox = holdings, cluster, outbox
        self._name, self._caller, self._partitions = renderer.name, renderer.caller, partitions
        self._lane = lane_of_source(renderer.caller, renderer.source.tenant)
        self._steps: deque[Offsets] = deque(maxlen=_STEPS_ELSEWHERE + 1)
        self._committed: Offsets = {}

    def sent(self, ends: Offsets) -> None:
        """Kafka has one more step's events, before these offsets."""
        self._steps.append(ends)

    def forget(self) -> None:
        """Kafka may have lost records, and then nobody would ever read as far as those."""
        self._steps.clear()

    async def wait(self, commits: Callable[[], Awaitable[Offsets]]) -> None:
        """`commits` gives the workers' committed offsets."""
        while True:
            if self._is_full() or self._is_behind_here() or not self._is_known_to_all():
                await asyncio.sleep(_POLL_S)
            elif not self._is_behind_elsewhere():
                return
            else:
                self._committed = await commits()
                if self._is_behind_elsewhere():
                    await asyncio.sleep(_COMMITS_POLL_S)

    @property
    def problem(self) -> str:
        if all(self._name in each.pipelines for each in self._others()):
            return ""
        return "Some workers do not have this pipeline in their settings"

    def _others(self) -> list[Report]:
        held = self._holdings.held.keys()
        workers = self._cluster.workers(time.time())
        return [each for each in workers if each.partitions and held.isdisjoint(each.partitions)]

    def _is_known_to_all(self) -> bool:
        """Settings reach workers one by one, and one that lacks it would dead-letter its events."""
        served = {n for each in self._others() for n in each.partitions} | set(self._holdings.held)
        return len(served) == self._partitions and not self.problem

    def _is_full(self) -> bool:
        if self._outbox.congested or self._refused() >= _MAX_REFUSED:
            return True
        for partition in self._holdings.held.values():
            lanes = partition.backlog.lanes
            if not partition.warm or self._lane in lanes or any(each in lanes for each in Unready):
                return True
        name = stored_form(self._lane).name
        return sum(each.backlog.get(name, 0) for each in self._others()) > _MAX_PARKED_ELSEWHERE

    def _refused(self) -> int:
        reports = (each.pipelines.get(self._name) for each in self._others())
        here = sum(len(each.waiting) for each in refused_in(self._holdings, self._caller))
        return here + sum(each.refused for each in reports if each)

    def _due(self, allowed: int) -> Offsets:
        return self._steps[-1 - allowed] if len(self._steps) > allowed else {}

    def _is_behind_here(self) -> bool:
        held, due = self._holdings.held, self._due(_STEPS_HERE)
        return any(n in held and held[n].position.next_offset < end for n, end in due.items())

    def _is_behind_elsewhere(self) -> bool:
        held, due = self._holdings.held, self._due(_STEPS_ELSEWHERE)
        return any(n not in held and self._committed.get(n, 0) < end for n, end in due.items())
