"""When a call must stop waiting for half price, to be in time at the ordinary one. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

# Nothing is known of a model or a quota before it has been used, so this part of a call's time is
# kept for the ordinary call, within these bounds.
_RESERVED_PART, _MIN_RESERVE_S, _MAX_RESERVE_S = 0.5, 20, 7200
# Requests that are parked in Kafka behind it may have as little as half its time.
_RESERVED_PART_IF_PARKED = 0.6
_TIMES_EXPECTED = 4
# Ordinary traffic uses the same quota.
_TIMES_QUOTA = 2


class Wait(NamedTuple):
    """One call that waits for half price."""

    since: float
    deadline: float
    quota_s: float = 0  # How much of its quota's time it would take as an ordinary call.
    has_parked: bool = False
    is_running: bool = False  # As a flex call, which is billed even if it is abandoned.


def leave_at(wait: Wait, *, expected_s: float) -> float:
    """For a call that has the quota to itself. `expected_s` is how long an ordinary one takes."""
    total_s = wait.deadline - wait.since
    reserve_s = max(_MIN_RESERVE_S, min(_RESERVED_PART * total_s, _MAX_RESERVE_S))
    if wait.has_parked:
        reserve_s = max(reserve_s, _RESERVED_PART_IF_PARKED * total_s)
    return wait.deadline - max(reserve_s, _TIMES_EXPECTED * expected_s)


def leave_times(waits: Sequence[Wait], *, expected_s: float) -> list[float]:
    """For all the calls of one quota, each of which must leave it time for those that follow.

    One that is running goes to the front of the queue if it is abandoned. So it need leave time
    only for the others that are running, and may take that from its reserve.
    """
    alone = {n: leave_at(wait, expected_s=expected_s) for n, wait in enumerate(waits)}
    times = _spaced(alone, waits)
    reserve_s = max(_MIN_RESERVE_S, _TIMES_EXPECTED * expected_s)
    running = {n: wait.deadline - reserve_s for n, wait in enumerate(waits) if wait.is_running}
    for index, latest in _spaced(running, waits).items():
        times[index] = min(alone[index], latest)
    return [times[index] for index in alone]


def _spaced(latest: dict[int, float], waits: Sequence[Wait]) -> dict[int, float]:
    """These times, by index of `waits`, made early enough for the quota to serve each in turn."""
    times: dict[int, float] = {}
    next_at = math.inf
    for index in sorted(latest, key=latest.__getitem__, reverse=True):
        next_at = times[index] = min(latest[index], next_at) - _TIMES_QUOTA * waits[index].quota_s
    return times
