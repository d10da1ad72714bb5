"""Who is given a process's audit records besides its metrics: tracing, if it is asked for."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import asynccontextmanager

import structlog

from ...schemas.settings.models import Settings
from ...schemas.stored.audit import AuditRecord

log = structlog.get_logger()

Observer = Callable[[AuditRecord], None]
_ASKING = ("TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_TRACES_ENDPOINT")


def wants_traces() -> bool:
    given = {
        name: os.environ.get(f"OTEL_{name}", "").lower() for name in (*_ASKING, "SDK_DISABLED")
    }
    is_off = given["SDK_DISABLED"] == "true" or given["TRACES_EXPORTER"] == "none"
    return not is_off and any(given[name] for name in _ASKING)


@asynccontextmanager
async def traced(settings: Callable[[], Settings]) -> AsyncGenerator[list[Observer]]:
    """Empty if tracing is off. OpenTelemetry is then not even imported."""
    tracing = None
    if wants_traces():
        try:
            from .tracing import Tracing

            tracing = Tracing(settings)
        except ModuleNotFoundError as error:  # The variables may be meant for other programs.
            log.warning(
                "no traces are sent: install Carpool with its extra otel", reason=str(error)
            )
        except Exception as error:  # The SDK raises many kinds, and none is worth a request.
            log.warning("no traces are sent: check the OTEL_* variables", reason=repr(error))
    try:
        yield [_harmless(tracing.observe)] if tracing else []
    finally:
        if tracing:
            await asyncio.to_thread(tracing.close)


def _harmless(observer: Observer) -> Observer:
    """An exception would stop the record's partition, and again under each later owner."""
    has_failed = False

    def observe(record: AuditRecord) -> None:
        nonlocal has_failed
        try:
            observer(record)
        except Exception:
            if not has_failed:
                log.exception("a span was lost; later losses are not logged")
            has_failed = True

    return observe


def to_all(observers: Sequence[Observer]) -> Observer:
    def observe(record: AuditRecord) -> None:
        for each in observers:
            each(record)

    return observers[0] if len(observers) == 1 else observe
