"""From a dead letter to the requests that ask for its work again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.public import WEBHOOK
from ...schemas.events.records import Record
from ...schemas.planning.planner import Planner
from ...schemas.stored.audit import DeadLetter, Outcome

# Gives the records at these offsets of the letter's partition of `requests`.
Fetch = Callable[[list[int]], Awaitable[dict[int, Record | None]]]


class Event(NamedTuple):
    """A request that is not yet written out. A letter's many waiters share one body."""

    id: str
    caller: str
    options: bytes
    body: bytes
    trace: str

    def write(self) -> bytes:
        return wire.write_event(self.id, self.caller, self.options, self.body, self.trace)


def may_have_acted(letter: DeadLetter, planner: Planner) -> bool:
    """Whether it changes state, and is not known to have been turned down."""
    if letter.reason.code == "outcome_unknown":
        return True
    harmless = ("unsent", "throttled", "exhausted", "rejected")
    # A ticket's letter lists no attempts.
    if letter.kind == "malformed" or (
        letter.attempts and all(each.result in harmless for each in letter.attempts)
    ):
        return False
    try:
        _, _, options, body, _, _ = wire.read_event(letter.event.encode())
        return planner.plan(options, body).changes_state
    except Refusal:
        return False  # `events_of` says why.


async def events_of(
    letter: DeadLetter, planner: Planner, *, timeout_s: float, fetch: Fetch
) -> list[Event]:
    """A request for each waiter. Raises Refusal if the letter's is not valid.

    Each has its caller and id of old, so the reply goes where the failure went.
    """
    _check_is_an_event(letter)
    # A reply for many ids would be lost on a waiter that did not ask for one.
    fresh = {"timeout_s": timeout_s, "redrive": True, "wait_for_route": None, "grouped": None}
    first = _read(letter.event.encode(), fresh)
    given = planner.resolve_options(first.options).options
    # A worker renders an event, under the settings that it has by then.
    shape = "" if given.kind == "event" else planner.plan(first.options, first.body).shape
    if source := given.source:
        # Or the worker would drop it as a redelivery.
        again = source.model_dump(exclude_none=True) | {"redrive_of": letter.offset}
        first = first._replace(options=wire.change_options(first.options, source=again))
    events = [] if letter.waiters else [first]
    reshaped: list[Outcome] = []
    for each in letter.waiters:
        if each.shape == shape or source:
            own = wire.change_options(first.options, key_name=each.key_name)
            events.append(
                first._replace(id=each.id, caller=each.caller, options=own, trace=each.traceparent)
            )
        else:
            reshaped.append(each)
    # These want their vector in another form than the letter's request, so theirs are needed.
    found = await fetch([each.offset for each in reshaped])
    for each in reshaped:
        record = found.get(each.offset)
        with suppress(Refusal):  # Kafka no longer has it, or has another in its place.
            theirs = _read((record.value if record else None) or b"", fresh)
            tenant = planner.resolve_options(theirs.options).tenant
            if (tenant, theirs.caller, theirs.id) == (letter.tenant, each.caller, each.id):
                events.append(theirs)
    return events


def _check_is_an_event(letter: DeadLetter) -> None:
    if letter.kind != "malformed":
        return
    if "\ufffd" in letter.event:
        raise Refusal("invalid_request", "The event was not UTF-8")
    if any(each.caller.startswith(WEBHOOK) for each in letter.waiters):
        # It holds the sender's payload, which must never be read as a request event.
        why = "It is a webhook's payload. Mend the template, and have the sender redeliver it"
        raise Refusal("invalid_request", why)


def _read(value: bytes, changes: Mapping[str, object]) -> Event:
    request_id, caller, options, body, _, trace = wire.read_event(value)
    options = wire.change_options(options, **changes)
    return Event(id=request_id, caller=caller, options=options, body=body, trace=trace)
