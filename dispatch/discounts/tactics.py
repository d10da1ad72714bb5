"""What works on each route and model, judged by the usage that comes back. Pure.

Verdicts are kept on `control`, and lapse, so that a provider that changes is tried again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast

from ...schemas.settings.fields import DAY_S
from ...schemas.settings.prices import Usage
from ...schemas.stored.control import Cluster, Tactic
from ..limits.quota import Quota

# How requests with a cold prefix go out. `one`: the rest follow one leader. `two`: they follow two,
# where a prefix is cached once it has been seen twice. `serial`: one after another, where each of
# a server's slots has a cache of its own. `off`: all at once.
Order = Literal["one", "two", "serial", "off"]

_KEPT_S = DAY_S
_OFF_S = 6 * 3600
_TRIALS = 12
# A prefix's first requests may all be writes, so marking is judged only after its reads were due.
_MARKS_JUDGED_S = 600
_WRITE_COST, _READ_GAIN = 0.25, 0.9  # As parts of the price of input.
_MAX_SCORES = 1000


@dataclass(slots=True)
class _Score:
    since: float
    trials: int = 0
    total: float = 0


class Tactics:
    """A `topic` is `markers`, a tier, or a kind of prefix, whose tactic is an `Order`."""

    def __init__(self, cluster: Cluster, publish: Callable[[Tactic], None]) -> None:
        self._cluster, self._publish = cluster, publish
        self._scores: dict[tuple[object, ...], _Score] = {}

    def get(self, quota: Quota, topic: str, now: float) -> str:
        """Empty if nothing is known."""
        known = self._cluster.tactics.get((quota.step.route, quota.step.model, topic))
        holds = known and now < known.until and known.identity == quota.route.identity
        return known.value if known and holds else ""

    def set(self, quota: Quota, topic: str, value: str, now: float, for_s: float = _KEPT_S) -> None:
        if self.get(quota, topic, now) == value:
            return
        route, model = quota.step
        tactic = Tactic(
            route=route,
            model=model,
            topic=topic,
            identity=quota.route.identity,
            value=value,
            until=now + for_s,
        )
        self._cluster.apply(tactic, now)  # It holds here before it has been read back.
        self._publish(tactic)

    def order(self, quota: Quota, kind: str, now: float) -> Order:
        usual = "two" if quota.step.model.startswith("deepseek-") else "one"
        usual = "serial" if quota.parallelism.known_to_queue else usual
        return cast(Order, self.get(quota, kind, now) or usual)

    def judge_order(self, quota: Quota, kind: str, tried: Order, *, hit: bool, now: float) -> None:
        """A request that went out after its prefix did found it cached, or did not."""
        if tried != self.order(quota, kind, now):
            return
        score = self._add((quota.step, kind, tried), hit, now)
        if score.trials < _TRIALS:
            return
        del self._scores[quota.step, kind, tried]
        hits = score.total / score.trials
        if tried != "serial" and quota.parallelism.queues and hits < 0.75:
            self.set(quota, kind, "serial", now)
        elif hits < 0.2 and tried == "one":
            self.set(quota, kind, "two", now, for_s=_OFF_S)
        elif hits < 0.2:
            self.set(quota, kind, "off", now, for_s=_OFF_S)

    def judge_marks(self, quota: Quota, kind: str, usage: Usage, now: float) -> None:
        """Writes cost extra, so marking must be repaid by reads."""
        gain = _READ_GAIN * usage.cached - _WRITE_COST * usage.written
        score = self._add((quota.step, kind), gain, now)
        if score.trials >= _TRIALS and now - score.since >= _MARKS_JUDGED_S:
            del self._scores[quota.step, kind]
            if score.total < 0:
                self.set(quota, kind, "off", now, for_s=_OFF_S)

    def _add(self, name: tuple[object, ...], amount: float, now: float) -> _Score:
        if len(self._scores) > _MAX_SCORES:  # Callers choose model names.
            self._scores.clear()
        score = self._scores.setdefault(name, _Score(since=now))
        score.trials += 1
        score.total += amount
        return score


def kind_of(size: int, marking: str) -> str:
    """Providers cache nothing under 1,024 or 4,096 tokens, so each length is judged apart."""
    length = "short" if size < 5000 else "medium" if size < 20_000 else "long"
    return f"{length} {marking} prefixes"
