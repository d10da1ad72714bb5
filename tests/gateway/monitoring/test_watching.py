"""Who may look at the dashboard, and what looking costs the gateway."""

import asyncio
import time
import tracemalloc

import pytest
from msgspec.structs import replace

from carpool.gateway.dashboard import Dashboard, watch
from carpool.gateway.dashboard.window import Window
from carpool.schemas.events import wire
from carpool.schemas.stored.control import Report
from carpool.transport.reader import Reader
from carpool.workflows.simulator import error_for
from tests.gateway.monitoring.traffic import flight, state_until, write_audit
from tests.rigs.cluster import CHAT, chat, eventually


@pytest.fixture
def readers(monkeypatch):
    """The readers that are open."""
    opened, start = [], Reader.start

    async def note(self):
        opened.append(self)
        await start(self)

    monkeypatch.setattr(Reader, "start", note)
    return lambda: {each for each in opened if each._consumer}


async def test_topics_are_read_only_while_somebody_looks(carpool, readers, monkeypatch):
    cluster = await carpool(gateways=0)
    await cluster.add_gateway()
    await cluster.post(CHAT, chat("unwatched"))
    assert (await cluster.get("/")).status == 200
    before = readers()

    def followed():
        topics = {topic for each in readers() for topic, _ in each._fetcher.positions}
        return topics & {cluster.topics.audit, cluster.topics.dead_letters}

    assert not followed()
    monkeypatch.setattr(watch, "IDLE_S", 1.5)
    await state_until(cluster, lambda state: state["totals"]["calls"] == 1 and len(followed()) == 2)
    await eventually(lambda: readers() <= before)

    await cluster.post(CHAT, chat("while nobody looked"))
    await state_until(cluster, lambda state: state["totals"]["calls"] == 2)


async def test_a_long_history_is_read_in_small_runs_with_requests_served_between(
    carpool, monkeypatch
):
    cluster, now = await carpool(), time.time()
    values = [wire.encode(flight(n, now)) for n in range(10_000)]
    # What a crash repeats, and what is not Carpool's, must change nothing.
    await write_audit(cluster, [*values, *values[-100:], b"\xff", b'{"v":2}', None])
    runs, read, resume, pace, add = [], [], asyncio.Event(), Dashboard._pace, Window.add

    async def hold(self):
        runs.append(len(read) - sum(runs))
        await resume.wait()
        await pace(self)

    monkeypatch.setattr(Dashboard, "_pace", hold)
    monkeypatch.setattr(Window, "add", lambda *args: read.append(add(*args)))

    assert (await cluster.get("/dashboard/state")).json["loading"]
    assert (await cluster.post(CHAT, chat("meanwhile"))).status == 200
    resume.set()
    state = await state_until(cluster, lambda state: state["totals"]["calls"] > 10_000)

    assert state["totals"]["calls"] == state["totals"]["requests"] == 10_001
    assert max(runs) <= 200


async def test_a_topic_that_cannot_be_read_is_reported_and_requests_go_on(carpool):
    cluster = await carpool()
    async with cluster.connection.admin() as admin:
        await admin.delete_topics([cluster.topics.dead_letters])

    async def refused():
        response = await cluster.get("/dashboard/state")
        return response.status == 503 and response

    assert "cannot read the audit and dead-letters" in (await eventually(refused)).body.decode()
    assert (await cluster.post(CHAT, chat("hello"))).status == 200


async def test_with_tenants_and_no_admin_key_nothing_opens_it(carpool, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "acme-key")
    cluster = await carpool(tenants={"acme": {"api_key_env": "ACME_KEY"}})

    for path in ("state", "look-up?id=a"):
        for headers in ({}, {"authorization": "Bearer acme-key"}):
            response = await cluster.get(f"/dashboard/{path}", headers)
            assert response.status == 401
            assert "gateway.admin_key_env" in response.json["error"]["message"]


def test_what_is_older_than_the_span_leaves_every_figure():
    window, start = Window(300, 1_000_000), 1_000_000
    window.add(flight(1, start, waiters=3), start)
    window.add(flight(2, start + 200), start + 200)
    assert window.last_minute(start + 200)["main", "m"].calls == 1
    assert window.summary(start + 200)["totals"]["requests"] == 4

    later = window.summary(start + 305)
    assert (later["totals"]["requests"], later["hot"]) == (1, [])
    assert not window.last_minute(start + 305)


def test_a_route_counts_its_calls_as_the_totals_do():
    window, now = Window(300, 1_000_000), 1_000_000
    record = flight(1, now)
    record.attempts[0].resent = True
    window.add(record, now)

    assert window.last_minute(now)["main", "m"].calls == window.summary(now)["totals"]["calls"] == 2


def test_a_hot_key_stands_out_of_a_flood_in_flat_memory():
    window, now = Window(300, 1_000_000), 1_000_000

    def flood(numbers):
        for n in numbers:
            window.add(flight(n if n % 50 else 0, now, waiters=2), now)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = flood(range(1000)), flood(range(1000, 10_000))
    finally:
        tracemalloc.stop()

    hottest = window.summary(now)["hot"][0]
    assert (int(hottest.fingerprint, 16), hottest.count) == (0, 200)
    assert late - early < 100_000


def test_unshared_flights_are_duplicates_only_when_close_in_time_in_whatever_order():
    window, now = Window(3600, 1_000_020), 1_000_020
    for number, age_s in enumerate((1, 2000, 0, 30)):
        window.add(flight(number, now - age_s, fingerprint="same", unshared="tools"), now)

    (unshared,) = window.summary(now)["unshared"]
    assert unshared["count"] == 2
    assert "read_only_tools" in unshared["why"]


async def test_a_refused_call_counts_once_while_its_flight_goes_on_and_as_it_ends(
    carpool, provider
):
    release = asyncio.Event()

    async def refuse_and_then_hold(call, _):
        if len(provider.calls) == 1:
            return error_for(call, 429, retry_after_s=0.05)
        await release.wait()
        return None

    cluster, provider.hook = await carpool(), refuse_and_then_hold
    asking = asyncio.create_task(cluster.post(CHAT, chat("refused once")))
    during = (await state_until(cluster, lambda state: state["totals"]["calls"]))["totals"]
    release.set()
    await asking
    after = (await state_until(cluster, lambda state: state["totals"]["requests"]))["totals"]

    assert (during["calls"], during["throttled"]) == (1, 1)
    assert (after["calls"], after["throttled"]) == (2, 1)


@pytest.mark.parametrize(
    ("counted_at", "partitions", "left"),
    [(99.5, [0], 2), (98.5, [0], 3), (100.5, [0], 3), (99.5, [1], 3)],
    ids=["in both", "refused since", "ended before", "another worker's"],
)
def test_a_reports_calls_are_left_out_once_the_audit_has_them(counted_at, partitions, left):
    window, record = Window(300, now=101), flight(1, at=100, partition=0)
    refused = replace(record.attempts[0], at=98, took_s=1, result="throttled", status=429)
    record.attempts.insert(0, refused)
    window.add(record, now=101)
    report = Report(worker="w", sequence=1, at=counted_at, partitions=partitions)
    report.unaudited_calls, report.unaudited_429s, report.unaudited_at = 3, 3, counted_at

    assert window.unaudited.beyond_the_audit([report]) == (left, left)
