"""Spans, as an OTLP receiver gets them."""

import asyncio
import os
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from carpool.workflows.running import observing, tracing
from carpool.workflows.running.observing import wants_traces
from carpool.workflows.simulator import answer_for, error_for
from tests.gateway.monitoring.traffic import SECRET, scrape_until
from tests.rigs.cluster import CHAT, chat, eventually


class Receiver:
    def __init__(self):
        self.bodies, self.spans, self.app = [], [], web.Application()
        self.app.router.add_post("/v1/traces", self._take)

    async def _take(self, request):
        self.bodies.append(await request.read())
        for resource in ExportTraceServiceRequest.FromString(self.bodies[-1]).resource_spans:
            self.spans += (span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    def named(self, name):
        return [span for span in self.spans if span.name == name]


@pytest.fixture
async def receiver(monkeypatch):
    async with Server((receiver := Receiver()).app) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        yield receiver


def traced(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{number:016x}-{flags}"}


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


async def test_each_callers_span_is_in_its_own_trace_and_linked_to_the_one_flight(
    receiver, carpool, provider
):
    cluster, release = await carpool(workers=2), asyncio.Event()

    async def hold(call, _):
        if len(provider.calls) == 1:
            return error_for(call, 429, retry_after_s=0.05)
        await release.wait()

    provider.hook = hold
    burst = asyncio.gather(*(cluster.post(CHAT, chat(SECRET), traced(n)) for n in (1, 2, 3)))
    await scrape_until(cluster, lambda found: found.total("waiters") == 3)
    release.set()
    await burst
    await cluster.post(CHAT, chat(SECRET), traced(4, flags="00"))
    await cluster.post(CHAT, chat(SECRET), traced(5))  # From the gateway's cache.
    await eventually(lambda: len(receiver.spans) >= 9)

    (flight,), requests = receiver.named("carpool.flight"), receiver.named("carpool.request")
    parents = [(span.trace_id.hex(), span.parent_span_id.hex()) for span in requests]
    assert sorted(parents) == [(f"{n:032x}", f"{n:016x}") for n in (1, 2, 3, 5)]
    for span in requests:
        assert [(to.trace_id, to.span_id) for to in span.links] == [
            (flight.trace_id, flight.span_id)
        ]
    waits, (refused, answered) = receiver.named("carpool.queue"), receiver.named("chat sim-chat")
    assert [span.parent_span_id for span in (*waits, refused, answered)] == [flight.span_id] * 4
    assert attributes(refused)["error.type"] == "throttled"
    assert attributes(answered)["gen_ai.provider.name"] == "openai"
    assert attributes(answered)["gen_ai.usage.input_tokens"] == provider.stats.prompt_tokens
    assert flight.start_time_unix_nano <= refused.start_time_unix_nano
    assert refused.end_time_unix_nano < answered.start_time_unix_nano
    for content in (SECRET, answer_for(SECRET)):
        assert content.encode() not in b"".join(receiver.bodies)


async def test_a_variable_that_the_sdk_refuses_stops_only_the_traces(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "nonsense")
    async with observing.traced(lambda: None) as observers:
        assert observers == []


async def test_a_span_that_cannot_be_made_costs_no_request(receiver, carpool, monkeypatch):
    monkeypatch.setattr(tracing, "_operation", lambda url: 1 / 0)
    cluster = await carpool()
    for prompt in ("one", "two", "one"):
        assert (await cluster.post(CHAT, chat(prompt))).status == 200
    await scrape_until(cluster, lambda found: found.total("requests_total") == 3)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"SERVICE_NAME": "x"}, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1"}, True),
        ({"TRACES_EXPORTER": "console"}, True),
        ({"TRACES_EXPORTER": "none", "EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}, False),
        ({"SDK_DISABLED": "True", "TRACES_EXPORTER": "otlp"}, False),
    ],
)
def test_the_standard_variables_turn_it_on_and_off(monkeypatch, variables, wanted):
    monkeypatch.setattr(os, "environ", {f"OTEL_{name}": given for name, given in variables.items()})
    assert wants_traces() == wanted


def test_while_it_is_off_opentelemetry_is_not_even_imported():
    code = "import sys, carpool.workflows.running.parts; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
