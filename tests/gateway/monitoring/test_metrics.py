import asyncio
import re
from pathlib import Path

from structlog.testing import capture_logs

from carpool.schemas.metrics import METRICS, Histogram, families
from carpool.workflows.running.parts import serving
from carpool.workflows.simulator import error_for
from tests.gateway.monitoring.traffic import event, scrape, scrape_until, state_until
from tests.rigs.cluster import CHAT, chat

ROOT = Path(__file__).parents[3]


async def test_callers_cannot_add_series(carpool):
    cluster = await carpool(route={"check_models": False})

    async def send(names):
        for name in names:
            await cluster.post(CHAT, chat("hello", model=name))
            await cluster.post(CHAT, chat("hello"), {"x-carpool-workload": name})
            await cluster.post(f"/v1/{name}", chat("hello"))
            await cluster.produce(
                event(name, chat(name, model=name), caller=name, key_name=name),
                event(name, chat("hello"), tenant=name),
                event(name, chat("hello"), url=f"/{name}"),
                event(name, chat("hello", model=name), caller=name, timeout_s=0),
            )

    async def series(requests):
        found = await scrape_until(cluster, lambda s: s.total("requests_total") == requests)
        return sorted((each.name, *each.labels.values()) for each in found.samples)

    await send(["chosen"])
    before = await series(7)
    await send(f"chosen-{n}" for n in range(25))

    assert await series(7 * 26) == before
    assert "chosen" not in str(before)


async def test_a_paused_route_shows_its_429_and_queue_while_flights_still_wait(carpool, provider):
    async def refuse(call, _):
        return error_for(call, 429, retry_after_s=400)

    provider.hook = refuse
    cluster = await carpool(sharing={"max_waiters": 2})
    await cluster.produce(event("first", chat("a")))
    await scrape_until(cluster, lambda found: found.total("provider_429_total"))
    await cluster.produce(*(event(str(n), chat("b")) for n in range(3)))

    found = await scrape_until(cluster, lambda s: s.total("requests_total", result="shed"))
    gauges = ("queue_depth", "flights", "waiters", "running_calls")
    assert [found.total(name, route="main") for name in gauges] == [2, 2, 3, 0]
    assert 300 < found.total("route_paused_seconds") <= 400
    state = await state_until(cluster, lambda state: state["routes"][0]["waiting"] == 2)
    assert 300 < state["routes"][0]["paused_s"] <= 400


async def test_requests_parked_for_want_of_memory_show_as_waiting(carpool, provider):
    provider.hook = lambda *_: asyncio.Event().wait()
    cluster = await carpool(worker={"memory_mb": 1}, route={"max_concurrency": 1}, grace_s=0.1)
    await cluster.produce(*(event(str(n), chat(f"{n} {'x' * 20_000}")) for n in range(40)))

    def all_read(found):
        return found.total("flights") + found.total("parked_requests", route="main") == 40

    found = await scrape_until(cluster, all_read)
    assert found.total("parked_requests") > 20
    assert found.total("memory_pressure", part="worker") > 0.9
    await state_until(cluster, lambda state: state["routes"][0]["waiting"] == 39)


async def test_unshared_duplicates_are_counted_but_advice_is_logged_once(carpool):
    cluster = await carpool()
    with capture_logs() as lines:
        for prompt in ("same", "same", "same", "same", "other"):
            await cluster.post(CHAT, chat(prompt, temperature=1))
        found = await scrape(cluster)

    assert found.by("unshared_duplicates_total", "reason") == {"sampled": 3}
    (advice,) = [line for line in lines if line["event"] == "duplicates are not being shared"]
    assert "The workload ci would share it" in advice["why"]


async def test_one_process_with_both_parts_reports_each_series_once(carpool):
    cluster = await carpool(workers=0, gateways=0)
    async with serving(cluster.settings, cluster.folder) as parts:
        for _ in range(3):
            async with cluster.http.post(parts.url + CHAT, json=chat("hello")) as response:
                assert response.status == 200
        found = await scrape(cluster, [parts])

    series = [(each.name, *each.labels.values()) for each in found.samples]
    assert len(series) == len(set(series))
    assert found.texts[0].count("# TYPE carpool_requests_total") == 1
    assert found.by("requests_total", "result") == {"called": 1, "cached": 2}


def test_a_histogram_counts_a_value_on_a_bound_as_within_it():
    histogram = Histogram()
    for seconds in (0.5, 0.6, 1e6):
        histogram.observe(seconds)
    found = families([("carpool_flight_seconds", ("main",), histogram)], part="worker")
    (family,) = (each for each in found if each.samples)

    within = {each.labels.get("le"): each.value for each in family.samples}
    assert [within[bound] for bound in ("0.25", "0.5", "1.0", "+Inf")] == [0, 1, 2, 3]


def test_rules_panels_and_docs_name_only_metrics_that_exist():
    files = ("deploy/alerts.yml", "deploy/grafana/dashboards/carpool.json", "docs/monitoring.md")
    rules, panels, page = ((ROOT / name).read_text() for name in files)

    named = set(re.findall(r"carpool_\w+", rules + panels + page))
    assert {name.removesuffix("_bucket") for name in named} <= set(METRICS)
    assert set(re.findall(r"`(Carpool\w+)`", page)) == set(re.findall(r"alert: (\w+)", rules))
