"""Exporting spans through OpenTelemetry's SDK. Import it only if `wants_traces`.

Spans are made from audit records, once their work has ended, so they cannot hold content. Each
request is a span in its caller's trace. A flight has its own trace, with its waits and attempts.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...schemas.dialects import DIALECTS, resolve
from ...schemas.errors import Refusal
from ...schemas.settings.models import Settings
from ...schemas.stored.audit import FAILED, Attempt, AuditRecord, Outcome

Attributes = dict[str, str | int | float]
_PROVIDERS = {kind.name: kind.gen_ai_name for each in DIALECTS.values() for kind in each.kinds}
_read_parent = TraceContextTextMapPropagator().extract


def _context_of(flight: str) -> SpanContext:
    """The same in every process, so that a gateway's cache hit links to a worker's flight."""
    hashed = sha256(flight.encode()).digest()
    return SpanContext(
        trace_id=int.from_bytes(hashed[:16]),
        span_id=int.from_bytes(hashed[16:24]),
        is_remote=True,
        trace_flags=TraceFlags(TraceFlags.SAMPLED),
    )


class _FlightIds(RandomIdGenerator):
    """Gives the next span the ids in `chosen`, while that is set."""

    chosen: SpanContext | None = None

    def generate_trace_id(self) -> int:
        return self.chosen.trace_id if self.chosen else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.chosen.span_id if self.chosen else super().generate_span_id()


class Tracing:
    """Give every audit record to `observe`. Raises ModuleNotFoundError for an unknown exporter."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings, self._ids = settings, _FlightIds()
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "carpool"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # The sampler judges requests. A flight is kept whenever one of its requests is.
        flights = TracerProvider(
            sampler=ALWAYS_ON, resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        for processor in map(BatchSpanProcessor, _exporters()):
            self._provider.add_span_processor(processor)
            flights.add_span_processor(processor)
        self._requests, self._flights = (p.get_tracer("carpool") for p in (self._provider, flights))

    def close(self) -> None:
        """It blocks until the last spans are sent."""
        self._provider.shutdown()

    def observe(self, record: AuditRecord) -> None:
        for failed in record.column.failed if record.column else ():
            self.observe(failed)
        about: Attributes = {
            "carpool.tenant": record.tenant,
            "carpool.route": record.route,
            "carpool.flight": record.flight,
            "gen_ai.request.model": record.model,
            "gen_ai.operation.name": _operation(record.url),
        }
        kept = [self._request(record, each, about) for each in record.requests]
        if record.action and (any(kept) or not kept):
            self._flight(record, about)

    def _request(self, record: AuditRecord, outcome: Outcome, about: Attributes) -> bool:
        """Returns whether it was sampled."""
        result = record.result_of(outcome)
        own = {"carpool.request.id": outcome.id, "carpool.caller": outcome.caller}
        span = self._requests.start_span(
            "carpool.request",
            context=_read_parent({"traceparent": outcome.traceparent}, Context()),
            kind=SpanKind.SERVER,
            attributes=_known(about | own | {"carpool.result": result}),
            links=[Link(_context_of(record.flight))] if record.flight else (),
            start_time=_ns(record.at - record.seconds_of(outcome)),
        )
        is_sampled = span.is_recording()
        _end(
            span, at=record.at, error=record.error.code if record.error and result in FAILED else ""
        )
        return is_sampled

    def _flight(self, record: AuditRecord, about: Attributes) -> None:
        self._ids.chosen = _context_of(record.flight)
        span = self._flights.start_span(
            "carpool.flight",
            context=Context(),
            attributes=_known(about | {"carpool.waiters": record.joined}),
            start_time=_ns(record.at - record.took_s),
        )
        self._ids.chosen = None
        for attempt in record.attempts:
            self._attempt(attempt, parent=trace.set_span_in_context(span), about=about)
        _end(span, at=record.at, error=record.error.code if record.error else "")

    def _attempt(self, attempt: Attempt, *, parent: Context, about: Attributes) -> None:
        self._flights.start_span(
            "carpool.queue",
            context=parent,
            attributes={"carpool.route": attempt.route},
            start_time=_ns(attempt.at - attempt.waited_s),
        ).end(_ns(attempt.at))
        route, operation = (
            self._settings().routes.get(attempt.route),
            about["gen_ai.operation.name"],
        )
        attributes: Attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDERS[route.kind] or route.kind if route else "",
            "gen_ai.request.model": attempt.model,
            "gen_ai.usage.input_tokens": attempt.tokens_in,
            "gen_ai.usage.output_tokens": attempt.tokens_out,
            "gen_ai.usage.cache_read.input_tokens": attempt.tokens_cached,
            "http.response.status_code": attempt.status,
            "carpool.route": attempt.route,
            "carpool.result": attempt.result,
            "carpool.provider_request_id": attempt.provider_request_id,
        }
        span = self._flights.start_span(
            f"{operation or 'call'} {attempt.model}".strip(),
            context=parent,
            kind=SpanKind.CLIENT,
            attributes=_known(attributes),
            start_time=_ns(attempt.at),
        )
        error = "" if attempt.result == "answered" else attempt.result
        _end(span, at=attempt.at + attempt.took_s, error=error)


def _exporters() -> list[SpanExporter]:
    variable = os.environ.get
    protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variable(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    names = [name.strip() for name in (variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    installed = entry_points(group="opentelemetry_traces_exporter")
    try:
        return [installed[otlp if name == "otlp" else name].load()() for name in names]
    except KeyError as error:
        raise ModuleNotFoundError(f"No exporter is named {error}") from None


def _operation(url: str) -> str:
    with suppress(Refusal):
        return resolve(url).endpoint.gen_ai_operation
    return ""


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value}


def _end(span: Span, *, at: float, error: str) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(_ns(at))


def _ns(at: float) -> int:
    return int(at * 1e9)
