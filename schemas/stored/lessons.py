"""What workers have learnt of a provider by calling it. It is kept on `control`."""

from __future__ import annotations

import msgspec


class Pace(msgspec.Struct, frozen=True, omit_defaults=True):
    """What 429s have shown: a number of calls at once, or else a rate."""

    at: float
    hold_s: float  # After this long, more is tried.
    low: float = 0  # Calls a second. The limit is between the two.
    high: float = 0
    by_minute: bool = False  # The provider counts over a whole minute.
    at_once: int = 0


class StatedLimit(msgspec.Struct, frozen=True, omit_defaults=True):
    """From a response's headers."""

    limit: float
    daily: bool = False  # Otherwise it is for a minute.


class Ceiling(msgspec.Struct, frozen=True, omit_defaults=True):
    """A batch with this many inputs and this many tokens is too large. 0 stands for any number."""

    inputs: int
    tokens: int
    passed: float  # The largest part of it that has been answered.
    until: float  # Then it may be tried again.
    life_s: float
    costly: bool = False  # Going past it takes a pause or a timeout.


class Lesson(msgspec.Struct, frozen=True, omit_defaults=True):
    """About one model on one route."""

    used_at: float = 0
    pace: Pace | None = None
    stated: dict[str, StatedLimit] = {}  # By unit.
    charges_usage: bool = False  # For tokens, and not the output cap.
    queues_past: int = 0  # It works on about so many of a worker's calls, and queues the rest.
    ceilings: tuple[Ceiling, ...] = ()
