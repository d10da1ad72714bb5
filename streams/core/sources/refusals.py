"""A pipeline's events wait out a refusal that is no fault of theirs, such as of a bad key.

One at a time asks again, and the rest follow once it is let through. Meanwhile the feeder stops.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from ....schemas.events.wire import WireReply
from ....schemas.sources.templates import is_template
from ..state.partition_state import PartitionState
from .entity import Delivery, Entity

_LASTING = ("provider_auth", "budget_exhausted", "quota_exhausted", "rate_limited")
_PROBE_S = 5
# So that thousands do not all go in one turn of the loop.
_SPACING_S = 0.0005
_EXPIRING_PER_PROBE = 100


def is_lasting(delivery: Delivery, reply: WireReply) -> bool:
    """Whether any other record of its pipeline would have got this reply too."""
    if not (reply.error and delivery.source.pipeline and (plan := delivery.plan)):
        return False
    if reply.error.code == "model_not_found" or reply.http_status == 404:
        # A record may itself have named what is missing.
        names_model = is_template(str(delivery.settings.body.get("model")))
        return not (names_model or plan.passes_through or plan.stateful)
    if reply.error.code == "expired":
        return not plan.changes_state  # Its call may have been under way.
    return reply.error.code in _LASTING


@dataclass(slots=True, eq=False)
class Refused:
    """One pipeline's events that wait, with the next to ask first."""

    offset: int
    why: str = ""
    waiting: dict[Delivery, Entity] = field(default_factory=dict[Delivery, Entity])
    done: bool = False


class Refusals:
    """Those of one partition. They are not journalled, since a new owner asks for everything."""

    def __init__(
        self, state: PartitionState, *, ask_again: Callable[[Entity, Delivery, float], None]
    ) -> None:
        self._timers, self._backlog, self._ask_again = state.timers, state.backlog, ask_again
        self.by_source: dict[str, Refused] = {}  # By `Source.name`.

    def add(self, entity: Entity, delivery: Delivery, why: str, now: float) -> None:
        if (refused := self.by_source.get(name := delivery.source.name)) is None:
            refused = self.by_source[name] = Refused(delivery.offset)
            self._timers.add(now + _PROBE_S, self._probe, refused)
        refused.why, refused.waiting[delivery] = why, entity

    def let_through(self, delivery: Delivery, now: float) -> None:
        """It has had some other reply. If it was refused before, the cause may be gone."""
        refused = self.by_source.get(delivery.source.name)
        if refused and refused.waiting.pop(delivery, None):
            self._end(refused)
            for index, (each, entity) in enumerate(refused.waiting.items()):
                self._timers.add(now + index * _SPACING_S, partial(self._ask_again, entity), each)

    def may_outlast_deadline(self, entity: Entity, delivery: Delivery) -> bool:
        """Only if it holds up nothing that is just in `requests`, whose retention would end."""
        is_exposed = entity.uncopied or delivery.lane in self._backlog.lanes
        return bool(delivery.source.pipeline) and not is_exposed

    def _probe(self, refused: Refused, now: float) -> None:
        waiting = {each: entity for each, entity in refused.waiting.items() if not each.result}
        refused.waiting = waiting
        if not waiting:
            return self._end(refused)
        expiring = (
            each
            for each, entity in waiting.items()
            if each.request.deadline <= now and not self.may_outlast_deadline(entity, each)
        )
        for each in list(islice(expiring, _EXPIRING_PER_PROBE)) or [next(iter(waiting))]:
            # They take turns, in case one is refused for a reason of its own.
            entity = waiting[each] = waiting.pop(each)
            self._ask_again(entity, each, now)
        self._timers.add(now + _PROBE_S, self._probe, refused)

    def _end(self, refused: Refused) -> None:
        refused.done = True
        self.by_source = {name: each for name, each in self.by_source.items() if not each.done}
