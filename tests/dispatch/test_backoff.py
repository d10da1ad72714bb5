"""One decision for everyone: pause, retry, fall back or fail. On the jumping clock."""

import asyncio
from itertools import pairwise

import pytest

from carpool.dispatch.provider.http import Lost, NotSent
from tests.dispatch.limiters import script
from tests.dispatch.rig import Provider, Reply, Rig, codes, error, now, simulated

FALLBACK = {"main": {"fallback": ["backup"]}, "backup": {}}
ACTING = {"url": "/v1/responses", "body": {"input": "Go on", "conversation": "c1"}}


def raising(failure):
    def decide(call):
        raise failure

    return decide


def on_main(decide):
    return lambda call: decide(call) if call.route == "main" else None


@simulated
async def test_a_refusal_pauses_every_worker_then_one_probe_goes_first():
    provider = Provider(script(error(429, retry_after=2)), latency_s=5)
    async with Rig(provider, workers=3) as rig:
        first = rig.send()
        await asyncio.sleep(0.1)
        await rig.burst(60)
        assert codes([await first]) == ["ok"]
    refusal, probe, *rest = (call.at for call in provider.calls)
    assert 2 <= probe - refusal < 2.1
    assert rest[0] - probe > 0.2
    assert sum(at < probe + 0.45 for at in rest) <= 4


@simulated
async def test_a_refused_probe_keeps_the_others_waiting():
    provider = Provider(script(*[error(429, retry_after=1)] * 3))
    async with Rig(provider, workers=3) as rig:
        rig.send()
        await asyncio.sleep(0.1)
        assert set(codes(await rig.burst(30))) == {"ok"}
    assert all(b.at - a.at >= 1 for a, b in pairwise(provider.calls[:4]))


@simulated
async def test_a_worker_that_starts_during_a_pause_keeps_to_it():
    async with Rig(provider := Provider(script(error(429, retry_after=30)))) as rig:
        rig.send()
        await asyncio.sleep(10)
        await rig.add_worker()
        await rig.send(worker=1)
    assert provider.calls[1].at - provider.calls[0].at >= 30


@simulated
async def test_without_a_hint_the_pauses_grow_and_the_request_waits_until_its_deadline():
    async with Rig(provider := Provider(lambda _: error(429))) as rig:
        request = rig.send(timeout_s=1000)
        assert codes([await request]) == ["rate_limited"] and now() > 970
    gaps = [round(b - a) for a, b in pairwise(provider.times(429))]
    assert gaps[:12] == [1, 2, 4, *[8] * 7, 30, 30] and len(request.attempts) < 25


@simulated
async def test_refusals_use_up_no_attempts():
    async with Rig(Provider(script(*[error(429, retry_after=1)] * 30, error(503)))) as rig:
        assert codes([await rig.send()]) == ["ok"]


@simulated
async def test_a_request_that_alone_gets_429_holds_up_no_other():
    provider = Provider(lambda call: error(429) if call.prompt == "r1" else None)
    async with Rig(provider) as rig:
        rig.send()
        for _ in range(50):
            await rig.send()
        began = now()
        for _ in range(300):
            await rig.send()
        assert now() - began < 1.1 * 300 * 0.205
    assert len(provider.times(429)) < 20


@simulated
async def test_a_route_that_only_ever_asks_for_a_moment_is_given_up_for_its_fallback():
    async with Rig(Provider(on_main(lambda _: error(429, retry_after=1))), **FALLBACK) as rig:
        assert (await rig.send()).route == "backup" and now() < 10


@simulated
async def test_those_who_cannot_outwait_a_pause_are_told_at_once():
    async with Rig(Provider(script(error(429, retry_after=30))), 2, {"rpm": 60}) as rig:
        began = now()
        refused, queued, patient = rig.send(timeout_s=20), rig.send(timeout_s=20), rig.send()
        await asyncio.sleep(0.1)
        told = [await refused, await queued, await rig.send(worker=1, timeout_s=20)]
        assert codes(told) == ["rate_limited"] * 3 and now() - began < 0.2
        assert told[0].retry_after_s == pytest.approx(30, abs=0.1)
        assert codes([await patient]) == ["ok"]


@simulated
async def test_a_pause_holds_up_no_other_model():
    async with Rig(Provider(script(error(429, retry_after=600)))) as rig:
        rig.send()
        await asyncio.sleep(0.1)
        await rig.send({"model": "other"})
        assert now() < 3


@simulated
async def test_a_spent_quota_fails_at_once_everywhere_and_is_tried_again_later():
    async with Rig(provider := Provider(script(error(429, type="insufficient_quota"))), 2) as rig:
        assert (await rig.send()).error.retryable is False
        await asyncio.sleep(0.1)
        assert set(codes(await rig.burst(10))) == {"quota_exhausted"}
        assert len(provider.calls) == 1
        await asyncio.sleep(61)
        assert set(codes(await rig.burst(10))) == {"ok"}


@simulated
async def test_failures_are_retried_with_growing_gaps_within_one_budget():
    async with Rig(provider := Provider(lambda _: error(500)), main={"max_attempts": 4}) as rig:
        assert (await rig.send()).http_status == 500
    gaps = [b - a for a, b in pairwise(provider.times(500))]
    assert len(gaps) == 3 and 0.18 < gaps[0] < gaps[1] < gaps[2]


@simulated
async def test_a_server_errors_hint_is_honoured_unless_the_deadline_comes_first():
    async with Rig(provider := Provider(script(*[error(503, retry_after=20)] * 2))) as rig:
        assert codes([await rig.send(timeout_s=10)]) == ["provider_unavailable"] and now() < 2
        assert codes([await rig.send()]) == ["ok"]
    assert provider.calls[2].at - provider.calls[1].at >= 20


@simulated
async def test_an_outage_is_probed_gently_and_waited_out():
    async with Rig(provider := Provider(raising(NotSent("refused")))) as rig:
        patient = [rig.send() for _ in range(50)]
        assert codes([await rig.send(wait_for_route=False)]) == ["provider_unavailable"]
        assert 10 < now() < 15
        provider.calls.clear()
        await asyncio.sleep(3600)
        assert len(provider.calls) <= 1801
        provider.decide, recovered = None, now()
        assert set(codes(await asyncio.gather(*patient))) == {"ok"}
        assert now() - recovered < 4
        assert max(len(request.attempts) for request in patient) < 25


@pytest.mark.parametrize("decide", [raising(Lost("reset")), lambda _: error(500)])
@simulated
async def test_a_call_that_may_have_acted_is_never_sent_again(decide):
    async with Rig(provider := Provider(decide), **FALLBACK) as rig:
        assert (await rig.send(**ACTING)).error
    assert provider.routes == ["main"]


@simulated
async def test_a_call_that_acts_is_sent_again_if_it_was_turned_away():
    provider = Provider(script(error(429), Reply(body={"status": "completed", "output": []})))
    async with Rig(provider) as rig:
        assert codes([await rig.send(**ACTING)]) == ["ok"]


@pytest.mark.parametrize(
    "decide",
    [
        raising(NotSent("refused")),
        lambda _: error(503),
        lambda _: error(401),
        lambda _: error(402),
        lambda _: error(429, retry_after=30),
    ],
    ids=["unreachable", "failing", "bad key", "no money", "long pause"],
)
@simulated
async def test_the_fallback_answers_at_once(decide):
    async with Rig(provider := Provider(on_main(decide)), **FALLBACK) as rig:
        answer = await rig.send()
        assert (answer.route, answer.reusable) == ("backup", True) and now() < 2
    assert provider.routes == ["main", "backup"]


@pytest.mark.parametrize(("timeout_s", "route"), [(60, "main"), (1, "backup")])
@simulated
async def test_a_short_pause_is_waited_out_if_there_is_time(timeout_s, route):
    async with Rig(Provider(script(error(429, retry_after=2))), **FALLBACK) as rig:
        assert (await rig.send(timeout_s=timeout_s)).route == route


@pytest.mark.parametrize(
    ("fallback", "models", "route"),
    [
        ("backup", ["bge-*"], "main"),
        ("backup", ["*"], "main"),
        ("backup", ["m"], "backup"),
        ({"route": "backup", "model": "m"}, ["*"], "backup"),
    ],
)
@simulated
async def test_vectors_come_only_from_a_fallback_that_names_their_model(fallback, models, route):
    main = {"fallback": [fallback], "max_attempts": 1}
    async with Rig(Provider(on_main(lambda _: error(503))), 1, main, {"models": models}) as rig:
        answer = await rig.embed("a")
    assert (answer.route, answer.reusable) == (route, route == "backup")


@simulated
async def test_a_fallback_is_not_asked_for_a_model_that_it_does_not_serve():
    provider = Provider(on_main(lambda _: error(503)))
    async with Rig(provider, 1, {"fallback": ["backup"]}, {"models": ["llama3"]}) as rig:
        await rig.send()
    assert "backup" not in provider.routes


@simulated
async def test_a_bad_request_does_not_fall_back():
    async with Rig(provider := Provider(lambda _: error(400)), **FALLBACK) as rig:
        assert (await rig.send()).http_status == 400
    assert provider.routes == ["main"]


@simulated
async def test_the_days_limit_sends_the_rest_to_the_fallback():
    async with Rig(Provider(), main={"fallback": ["backup"], "rpd": 3}, backup={}) as rig:
        routes = [answer.route for answer in await rig.burst(10)]
    assert routes == ["main"] * 3 + ["backup"] * 7


@simulated
async def test_the_breaker_spares_a_failing_route_until_a_probe_succeeds():
    async with Rig(provider := Provider(on_main(lambda _: error(500))), **FALLBACK) as rig:
        for _ in range(100):
            assert (await rig.send()).route == "backup"
        assert provider.routes.count("main") <= 5 + now() / 2 + 3
        provider.decide = None
        await asyncio.sleep(2)
        assert [(await rig.send()).route for _ in range(5)] == ["main"] * 5


@simulated
async def test_only_the_probe_waits_on_a_broken_route_that_hangs():
    async with Rig(provider := Provider(on_main(lambda _: error(500))), **FALLBACK) as rig:
        await rig.burst(10)
        provider.decide = on_main(lambda _: Reply(after_s=600))
        for wanted in (1, 0):
            await asyncio.sleep(5)
            requests = [rig.send() for _ in range(10)]
            await asyncio.sleep(1)
            assert sum(not request.done.done() for request in requests) == wanted


@simulated
async def test_two_failing_routes_are_not_hammered_in_turn():
    async with Rig(provider := Provider(lambda _: error(500)), **FALLBACK) as rig:
        assert (await rig.send()).http_status == 500
    assert provider.routes == ["main", "backup"] * 5
    assert provider.calls[-1].at - provider.calls[0].at > 5


@simulated
async def test_impatient_callers_are_told_when_every_route_is_down():
    async with Rig(Provider(raising(NotSent("refused"))), **FALLBACK) as rig:
        assert set(codes(await rig.burst(20, wait_for_route=False))) == {"provider_unavailable"}
        assert now() < 16


@simulated
async def test_another_models_answer_is_not_reusable_and_its_vectors_are_not_wanted():
    main = {"fallback": [{"route": "backup", "model": "other"}], "max_attempts": 2}
    async with Rig(provider := Provider(on_main(lambda _: error(500))), 1, main, {}) as rig:
        answer = await rig.send()
        assert (answer.route, answer.model, answer.reusable) == ("backup", "other", False)
        assert provider.calls[-1].body["model"] == "other"
        assert (await rig.embed("text")).http_status == 500
    assert provider.routes.count("backup") == 1


@simulated
async def test_a_fallback_keeps_to_the_tenants_routes_and_its_own_headers():
    main = {"fallback": ["backup"], "forward_headers": ["x-org"], "max_attempts": 1}
    tenants = {"free": {"routes": ["main"]}, "paid": {}}
    provider = Provider(on_main(lambda _: error(500)))
    async with Rig(provider, 1, main, {}, tenants=tenants) as rig:
        assert (await rig.send(tenant="free")).http_status == 500
        assert (await rig.send(tenant="paid", headers={"X-Org": "o1"})).route == "backup"
    # The fourth call is the probe that follows two different failures.
    assert [call.headers.get("x-org") for call in provider.calls] == [None, "o1", None, None]
