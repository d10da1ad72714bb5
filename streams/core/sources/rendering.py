"""Making requests from the events that reach a worker unrendered."""

from __future__ import annotations

from collections.abc import Sequence

from ....schemas.errors import Refusal
from ....schemas.events import wire
from ....schemas.events.topics import partition_of
from ....schemas.planning.plan import Plan
from ....schemas.settings.environment import SetupError
from ....schemas.sources.rendering import Renderer
from ....schemas.sources.topic import TopicRenderer
from ..state.context import WorkerContext
from ..state.partition_state import PartitionState
from .entity import Delivery


def _renderer(context: WorkerContext, delivery: Delivery) -> Renderer:
    try:
        return context.renderers.of(delivery.source, delivery.settings)
    except SetupError as error:
        raise Refusal("invalid_request", str(error)) from None


def plan_of(context: WorkerContext, burst: Sequence[Delivery]) -> Plan:
    """One request for all of these. Raises Refusal."""
    renderer = _renderer(context, burst[-1])
    try:
        body = renderer.render_burst([each.carried for each in burst if each.carried])
    except (ValueError, TypeError, LookupError, RecursionError):
        raise Refusal("invalid_request", "body: The event has no payload of JSON") from None
    return context.planner.plan(wire.write_options(renderer.options), body)


def read_again(state: PartitionState, delivery: Delivery, now: float) -> None:
    """Send on the events of a redriven record. Raises Refusal if it still cannot be read."""
    carried, source, planner = delivery.carried, delivery.source, state.context.planner
    assert carried and carried.unread
    renderer = _renderer(state.context, delivery)
    if source.redrive_of is None or not carried.origin or not isinstance(renderer, TopicRenderer):
        raise Refusal("invalid_request", carried.unread.why)
    events = renderer.events(carried.origin, carried.unread.value)
    events = [each for each in events if source.part in (None, each.source.get("part"))]
    if len(events) == 1 and (unread := events[0].carried.unread):
        raise Refusal("invalid_request", unread.why)
    for event in events:
        # Under another entity its place is not known, so it must not pass for the latest.
        is_placed = event.source.get("entity") == source.entity
        event.source["redrive_of"] = source.redrive_of if is_placed else 0
        options, value = renderer.encode(event)
        key = planner.resolve_options(options).ticket
        home = partition_of(key, planner.policy.partitions)
        state.publisher.forward(home, key, value, int(now * 1000))
