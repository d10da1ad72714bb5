"""From a request's HTTP headers to the options of its event."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from time import time
from typing import Any, NamedTuple

from aiohttp.web import BaseRequest

from ..schemas.dialects import DIALECTS
from ..schemas.errors import Refusal
from ..schemas.settings.policy import Policy
from .access import Identity

# The headers that bear on a request's options, each as its name in lower case and its value.
Found = tuple[tuple[bytes, bytes], ...]

_PREFIX = b"x-carpool-"
# What each SDK says of how long it will wait.
SDK_TIMEOUTS = tuple(name.encode() for each in DIALECTS.values() for name in each.timeout_headers)
_STANDARD = (b"idempotency-key", b"cache-control", b"prefer", *SDK_TIMEOUTS)


def _seconds_until(text: str) -> float:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError("no time zone")
    return max(0, moment.timestamp() - time())


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("neither true nor false")
    return text.lower() == "true"


class OptionHeader(NamedTuple):
    field: str  # Of `Options`, which checks the value further.
    parse: Callable[[str], object]  # Raises ValueError.


# By what follows `x-carpool-` in the header's name.
OPTION_HEADERS = {
    "share": OptionHeader(field="share", parse=str.lower),
    "tier": OptionHeader(field="tier", parse=str.lower),
    "timeout-s": OptionHeader(field="timeout_s", parse=float),
    "deadline": OptionHeader(field="timeout_s", parse=_seconds_until),
    "priority": OptionHeader(field="priority", parse=int),
    "cache-ttl-s": OptionHeader(field="cache_ttl_s", parse=float),
    "workload": OptionHeader(field="workload", parse=str),
    "schema-version": OptionHeader(field="schema_version", parse=str),
    "retrieval-snapshot": OptionHeader(field="retrieval_snapshot", parse=str),
    "files": OptionHeader(field="files", parse=_names),
    "wait-for-route": OptionHeader(field="wait_for_route", parse=_boolean),
}


def relevant_names(policy: Policy) -> frozenset[bytes]:
    """The headers, apart from Carpool's own, that bear on a request's options."""
    forwarded = (name for route in policy.routes.values() for name in route.passed_headers)
    return frozenset((*_STANDARD, *(name.encode() for name in forwarded)))


def relevant(request: BaseRequest, names: frozenset[bytes]) -> Found:
    """The request's headers that are Carpool's own or have one of these names."""
    return tuple(
        (lower, value)
        for name, value in request.raw_headers
        if (lower := name.lower()) in names or lower.startswith(_PREFIX)
    )


def seconds_in(sdk_timeout: bytes) -> float:
    """0 if the header's value is no number, as when the SDK has no timeout."""
    return float(sdk_timeout) if sdk_timeout.strip().replace(b".", b"", 1).isdigit() else 0


def options_of(identity: Identity, found: Found, policy: Policy) -> dict[str, Any]:
    """The options that these headers ask for. Raises Refusal for an unknown or invalid one.

    Two are unfinished: `headers` has those that any route forwards, and `job` is only True.
    """
    options: dict[str, Any] = {**identity._asdict(), "grouped": True}
    sdk_timeout_s = None
    for raw_name, raw_value in found:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1").strip()
        words = {word.strip() for word in value.lower().replace(";", ",").split(",")}
        if raw_name.startswith(_PREFIX):
            field, parsed = _read_option(name, value)
            options[field] = parsed
        elif raw_name in SDK_TIMEOUTS:
            sdk_timeout_s = min(seconds_in(raw_value), policy.retention_s) or sdk_timeout_s
        elif name == "idempotency-key":
            options["idempotency_key"] = value
        elif name == "cache-control":
            options["refresh"] = bool(words & {"no-cache", "no-store", "max-age=0"}) or None
        elif name == "prefer":
            options["job"] = "respond-async" in words or None
        else:
            options.setdefault("headers", {})[name] = value
    if not options.get("job"):
        options.setdefault("timeout_s", sdk_timeout_s)
        options.setdefault("wait_for_route", False)
    return options


def _read_option(name: str, value: str) -> tuple[str, object]:
    """The option that one of Carpool's own headers sets, and its value."""
    header = OPTION_HEADERS.get(name.removeprefix(_PREFIX.decode()))
    if header is None:
        known = ", ".join(f"x-carpool-{each}" for each in OPTION_HEADERS)
        raise Refusal("invalid_request", f"Unknown header {name[:80]}. There are: {known}")
    try:
        parsed = header.parse(value)
        if isinstance(parsed, float) and not 0 <= parsed < 1e12:
            raise ValueError
    except (ValueError, OverflowError):
        raise Refusal("invalid_request", f"The header {name} has an invalid value") from None
    return header.field, parsed
