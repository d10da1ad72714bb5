"""From a request's HTTP headers to the options of its event."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from time import time
from typing import Any

from aiohttp.web import BaseRequest

from ..schemas.errors import Refusal
from ..schemas.settings.policy import Policy
from .access import Identity

Found = tuple[tuple[bytes, bytes], ...]

_PREFIX = b"x-carpool-"
# What each SDK says of how long it will wait.
SDK_TIMEOUTS = (b"x-stainless-read-timeout", b"x-stainless-timeout", b"x-server-timeout")
_STANDARD = (b"idempotency-key", b"cache-control", b"prefer", *SDK_TIMEOUTS)


def _until(text: str) -> float:
    if (moment := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError
    return max(0, moment.timestamp() - time())


_OPTIONS: dict[str, Callable[[str], object]] = {
    "share": str.lower,
    "timeout-s": float,
    "deadline": _until,
    "priority": int,
    "cache-ttl-s": float,
    "workload": str,
    "schema-version": str,
    "retrieval-snapshot": str,
    "files": lambda text: [name.strip() for name in text.split(",")],
    "wait-for-route": lambda text: ("false", "true").index(text.lower()) == 1,
}


def relevant_names(policy: Policy) -> frozenset[bytes]:
    forwarded = (name for route in policy.routes.values() for name in route.forward_headers)
    return frozenset((*_STANDARD, *(name.lower().encode() for name in forwarded)))


def relevant(request: BaseRequest, names: frozenset[bytes]) -> Found:
    return tuple(
        (lower, value)
        for name, value in request.raw_headers
        if (lower := name.lower()) in names or lower.startswith(_PREFIX)
    )


def options_of(identity: Identity, found: Found, policy: Policy) -> dict[str, Any]:
    """`headers` has those that any route forwards. `job` is True if the caller will poll."""
    options: dict[str, Any] = {**identity._asdict(), "grouped": True}
    sdk_timeout_s = None
    for raw_name, raw_value in found:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1").strip()
        words = {word.strip() for word in value.lower().replace(";", ",").split(",")}
        if raw_name.startswith(_PREFIX):
            option = name.removeprefix(_PREFIX.decode())
            field = "timeout_s" if option == "deadline" else option.replace("-", "_")
            options[field] = _parse(name, option, value)
        elif raw_name in SDK_TIMEOUTS:
            if value.replace(".", "", 1).isdecimal():
                sdk_timeout_s = min(float(value), policy.retention_s) or None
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


def _parse(name: str, option: str, value: str) -> object:
    if option not in _OPTIONS:
        known = ", ".join(f"x-carpool-{each}" for each in _OPTIONS)
        raise Refusal("invalid_request", f"Unknown header {name[:80]}. There are: {known}")
    try:
        parsed = _OPTIONS[option](value)
        if isinstance(parsed, float) and not 0 <= parsed < 1e12:
            raise ValueError
    except (ValueError, OverflowError):
        raise Refusal("invalid_request", f"The header {name} has an invalid value") from None
    return parsed
