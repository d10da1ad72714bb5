"""After one mixed run on two workers and two gateways, every figure is the provider's."""

import pytest

from carpool.schemas.metrics import METRICS
from carpool.workflows.simulator import tokens_in
from tests.gateway.monitoring.traffic import SECRET, TRACE, scrape, state_until

pytestmark = pytest.mark.asyncio(loop_scope="module")


def avoided_tokens(run):
    embedded = next(call for call in run.provider.calls if "ant" in call.inputs)
    assert embedded.prompt_tokens == len(embedded.inputs) * tokens_in("ant")
    return 16 * run.tokens_of("popular") + 2 * run.tokens_of("keyed") + tokens_in("ant")


async def settled(run, **options):
    def check(state):
        totals = state["totals"]
        return (
            totals["requests"] >= run.results.total()
            and totals["dead_letters"] >= 2
            and (totals["calls"] >= run.provider.stats.calls)
        )

    return await state_until(run.cluster, check, **options)


async def test_metrics_count_the_calls_and_tokens_that_the_provider_counted(mixed):
    found, stats = await scrape(mixed.cluster), mixed.provider.stats

    assert found.by("provider_calls_total", "route") == {"main": stats.calls}
    assert found.total("provider_call_seconds_count") == stats.calls
    assert found.total("provider_429_total") == stats.throttled == 1
    assert tuple(found.by("provider_tokens_total", "direction").values()) == mixed.tokens
    assert found.total("provider_usd_total") == pytest.approx(sum(mixed.tokens))
    assert found.total("validation_failures_total") == 1


async def test_metrics_count_each_request_once_and_what_it_was_spared(mixed):
    found = await scrape(mixed.cluster)

    assert found.by("requests_total", "result") == mixed.results
    assert found.total("request_errors_total") == mixed.results["error"]
    assert found.total("request_errors_total", route="(none)", code="invalid_request") == 2
    assert found.total("joined_callers_total") == 11
    # One of a request's two embedding inputs is half of a call.
    assert found.total("avoided_calls_total") == 18.5
    assert found.total("avoided_tokens_total") == avoided_tokens(mixed)
    assert found.total("avoided_usd_total") == pytest.approx(avoided_tokens(mixed))


async def test_gauges_follow_the_work_in_progress(mixed):
    held, after = mixed.while_held, await scrape(mixed.cluster)
    gauges = ("flights", "waiters", "running_calls")

    assert [held.total(name, route="main") for name in gauges] == [1, 12, 1]
    assert all(held.total("memory_pressure", part=part) > 0 for part in ("worker", "gateway"))
    assert [after.total(name) for name in (*gauges, "memory_pressure")] == [0] * 4
    assert after.by("ready", "part") == {"worker": 2, "gateway": 2}
    assert after.total("partitions") == 4


async def test_each_part_serves_just_what_the_table_says(mixed):
    cluster = mixed.cluster
    for part, name in ((cluster.workers[0], "worker"), (cluster.gateways[0], "gateway")):
        (text,) = (await scrape(cluster, [part])).texts
        served = [line.split()[2:] for line in text.splitlines() if line.startswith("# TYPE carp")]
        listed = [[n, each.kind] for n, each in METRICS.items() if each.part in (name, "both")]

        assert sorted(served) == sorted(listed)


@pytest.mark.parametrize(("gateway", "span_s"), [(0, 300), (1, 3600), (1, 86_400)])
async def test_any_gateway_shows_the_whole_cluster_as_the_provider_counted_it(
    mixed, gateway, span_s
):
    state = await settled(mixed, gateway=gateway, span_s=span_s)
    totals, calls = state["totals"], mixed.provider.stats.calls

    assert (totals["calls"], totals["throttled"]) == (calls, 1)
    assert (totals["tokens_in"], totals["tokens_out"]) == mixed.tokens
    assert totals["usd"] == pytest.approx(sum(mixed.tokens))
    assert totals["results"] == mixed.results
    assert (totals["avoided_calls"], totals["avoided_tokens"]) == (18.5, avoided_tokens(mixed))
    assert totals["avoided_usd"] == pytest.approx(avoided_tokens(mixed))
    assert list(map(sum, zip(*state["series"], strict=True))) == [totals["requests"], calls]


async def test_the_dashboard_names_hot_keys_unshared_duplicates_and_dead_letters(mixed):
    state = await settled(mixed)

    assert (state["hot"][0]["fingerprint"], state["hot"][0]["count"]) == (mixed.popular, 16)
    (unshared,) = state["unshared"]
    assert (unshared["reason"], unshared["count"]) == ("sampled", 2)
    assert "workload ci" in unshared["why"]
    assert sorted(letter["kind"] for letter in state["dead_letters"]) == ["failed", "malformed"]
    assert SECRET not in str(state)


async def test_the_dashboard_shows_each_models_limits_and_its_calls_today(mixed):
    def counted(state):
        return sum(each["calls_today"] for each in state["routes"]) >= mixed.provider.stats.calls

    rows = (await state_until(mixed.cluster, counted))["routes"]

    assert [(row["route"], row["model"]) for row in rows] == [
        ("main", "sim-chat"),
        ("main", "sim-embed"),
    ]
    # The other model was refused once, and may have learnt a lower limit.
    assert (rows[1]["limits"]["rpm"], rows[1]["limits"]["rpd"]) == (60_000, 1000)
    assert rows[1]["calls_today"] == sum(bool(call.inputs) for call in mixed.provider.calls)


async def look_up(run, query):
    await settled(run)
    return (await run.cluster.get(f"/dashboard/look-up?{query}", gateway=1)).json


async def test_a_look_up_tells_of_each_attempt_and_the_trace(mixed):
    (story,) = (await look_up(mixed, f"id={mixed.throttled.headers['x-request-id']}"))["stories"]

    assert [attempt["status"] for attempt in story["record"]["attempts"]] == [429, 200]
    assert [(each["result"], each["traceparent"]) for each in story["requests"]] == [
        ("called", TRACE)
    ]
    assert [call.headers.get("traceparent") for call in mixed.provider.calls].count(TRACE) == 2


async def test_a_look_up_follows_a_ticket_to_its_call(mixed):
    found = await look_up(mixed, f"id={mixed.keyed[0].headers['x-request-id']}")

    assert [story["record"]["kind"] for story in found["stories"]] == ["flight", "ticket"]


async def test_a_look_up_by_fingerprint_accounts_for_every_request(mixed):
    stories = (await look_up(mixed, f"fingerprint={mixed.popular[:10].upper()}"))["stories"]

    assert sum(len(story["requests"]) + story["more"] for story in stories) == 17


async def test_a_look_up_says_when_there_is_nothing(mixed):
    found = await look_up(mixed, "id=unheard-of")

    assert found["stories"] == []
    assert found["note"].startswith("Nothing found")


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("state?span_s=7", 400, "span_s must be one of 300"),
        ("look-up", 400, "Give an id"),
        ("look-up?id=" + "x" * 301, 400, "at most 300"),
        ("window.py", 404, "The dashboard is at /"),
    ],
    ids=["span", "no id", "long id", "file"],
)
async def test_a_bad_question_is_refused_with_its_cause(mixed, path, status, cause):
    response = await mixed.cluster.get(f"/dashboard/{path}")

    assert response.status == status
    assert cause in response.json["error"]["message"]
