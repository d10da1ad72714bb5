"""What a dialect can tell from a provider's error body and rate headers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar, Literal, NamedTuple

from ..bodies.fingerprint import Json

DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_MAX_MESSAGE_CHARS = 2000
HARMLESS_PROMPT = "Say OK."
HARMLESS_OUTPUT_TOKENS = 16  # The least that OpenAI's Responses takes.


class RateHeaders(NamedTuple):
    """The response headers that state a limit a minute, and how much of it is left."""

    unit: Literal["requests", "tokens"]
    limit: str
    remaining: str
    reset: str = ""  # One that gives, as a duration, how long until the limit is whole again.


class HarmlessRequest(NamedTuple):
    """A request whose refusal must be about the key, the money or the route. It is no stream."""

    path: str
    body: Json


class RefusalReader:
    """Recognises one API's ways of saying no. By default it recognises nothing.

    Proxies pass one provider's errors on through another's API, so every dialect's reader is
    asked about every refusal. Answer only on a sure sign. `error` may have any shape.
    """

    rate_headers: ClassVar[tuple[RateHeaders, ...]] = ()

    def status_of(self, error: Json) -> int | None:
        """The HTTP status that an error stands for, when it came with HTTP 200."""
        return None

    def can_never_fit(self, status: int, error: Json) -> bool:
        """Whether the request itself is too large, though the status suggests trying again."""
        return False

    def quota_is_spent(self, error: Json) -> bool:
        """Whether the money or the day's quota is gone, so that a short wait will not help."""
        return False

    def credit_is_only_held(self, error: Json) -> bool:
        """Whether an HTTP 402 will pass once the calls that are running have ended."""
        return False

    def blames_key(self, error: Json) -> bool:
        """Whether the API key was turned down, whatever the status."""
        return False

    def blames_prompt(self, error: Json) -> bool:
        """Whether an HTTP 401 or 403 is about what was asked, and not about the key."""
        return False

    def harmless_request(self, *, path: str, refused: Json) -> HarmlessRequest | None:
        """A request to this endpoint that costs next to nothing and that nobody would refuse.

        Only the request's own dialect is asked. None if the endpoint has no such request.
        """
        return None

    def waits_s(self, error: Json) -> list[float]:
        """The waits that the error's own fields ask for."""
        return []

    def resets_s(self, headers: Mapping[str, str]) -> list[float]:
        """For each limit that is used up, how long until it is whole again."""
        return []


def message_of(error: Json) -> str:
    """The start of an error's message, which is short enough to search."""
    message = error.get("message")
    return message[:_MAX_MESSAGE_CHARS] if isinstance(message, str) else ""


def number(text: str | None) -> float | None:
    """The finite number, zero or more, that the text spells. None for anything else."""
    with suppress(ValueError):
        value = float(text) if text else math.nan
        if math.isfinite(value) and value >= 0:
            return value
    return None


def duration_s(text: str) -> float:
    """The seconds in a duration such as `1m3.5s`, or 0 if the text is not one."""
    parts = DURATION_PART.findall(text[:100])
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
