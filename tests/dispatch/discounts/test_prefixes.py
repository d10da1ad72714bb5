"""One write for a prefix, against each provider's rules and beside direct calls."""

import asyncio
import json
from functools import partial

import pytest

from carpool.schemas.stored.control import read_message
from carpool.workflows.simulator import Simulator, error_for
from tests.dispatch.rig import now, simulated
from tests.rigs.documents import APIS, NO_CACHE, answers, document, questions, request_for

from .rig import Shop

ANTHROPIC, OLD_OPENAI = APIS["Anthropic"], APIS["OpenAI before 5.6"]


def shop_for(api, workers=2, route=(), latency_s=2, **values):
    simulator = Simulator(prompt_cache=api.rules, latency_s=latency_s)
    return Shop(simulator, workers, api.route("http://main", **dict(route)), **values)


async def through(shop, api, document, question, **options):
    answer = await shop.question(api, document, question, **options)
    assert answers(answer.body.decode(), question)


async def ratios(shop, api, work, **options):
    """How many times smaller the bill is than for direct calls, and how much longer it takes."""
    direct_usd, direct_s = await shop.measure(partial(shop.direct, api), work)
    spent = shop.usd
    usd, took_s = await shop.measure(partial(through, shop, api, **options), work)
    assert shop.usd - spent == pytest.approx(usd)
    return direct_usd / usd, took_s / direct_s


def burst(shop, api, text, size=10, **options):
    return asyncio.gather(*(shop.question(api, text, f"q{n}", **options).done for n in range(size)))


def mostly_long(first, *others):
    return pytest.mark.parametrize(
        "name", [first, *(pytest.param(each, marks=pytest.mark.long) for each in others)]
    )


@mostly_long("Anthropic", *(name for name in APIS if name != "Anthropic"))
@simulated
async def test_twenty_questions_on_each_of_thirty_documents(name):
    api = APIS[name]
    async with shop_for(api) as shop:
        smaller, longer = await ratios(shop, api, questions(30, 20))
    print(f"{name}: {smaller:.2f} times smaller, {longer:.2f} times as long")
    assert smaller >= 3.5
    assert longer <= 2


@mostly_long("OpenAI since 5.6", "OpenAI before 5.6", "Gemini")
@simulated
async def test_the_same_on_flex(name):
    api = APIS[name]
    async with shop_for(api, route={"economy": "flex"}) as shop:
        smaller, _ = await ratios(shop, api, questions(30, 20), tier="economy")
    print(f"{name}: {smaller:.2f} times smaller")
    assert smaller >= 6


@simulated
async def test_a_cache_that_sometimes_misses_is_still_used():
    async with shop_for(APIS["Gemini"]) as shop:
        shop.simulator.misses_every = 10
        smaller, _ = await ratios(shop, APIS["Gemini"], questions(15, 20))
    assert smaller >= 2.5


@pytest.mark.parametrize("name", ["OpenAI before 5.6", "Anthropic"])
@simulated
async def test_prompts_that_share_nothing_are_neither_held_nor_marked(name):
    api = APIS[name]
    async with shop_for(api) as shop:
        await ratios(shop, api, questions(64, 1, tokens=1500))  # The quota's first steps.
        smaller, longer = await ratios(shop, api, questions(300, 1, tokens=1500, seed=1))
        assert not any(b"cache_control" in call.raw for call in shop.simulator.calls)
    assert smaller == pytest.approx(1)
    assert longer <= 1.01


@simulated
async def test_a_provider_with_no_cache_is_soon_left_alone_and_a_new_worker_knows():
    async with shop_for(NO_CACHE) as shop:
        await ratios(shop, NO_CACHE, questions(15, 20, tokens=1500))
        for worker in list(shop.workers):
            await worker.stop()
            await shop.add_worker()
        await ratios(shop, NO_CACHE, questions(64, 1, tokens=1500, seed=2))
        smaller, longer = await ratios(shop, NO_CACHE, questions(15, 20, tokens=1500, seed=1))
    assert smaller == pytest.approx(1)
    assert longer <= 1.1


@simulated
async def test_short_prefixes_that_are_never_cached_do_not_stop_the_holding_of_long_ones():
    async with shop_for(OLD_OPENAI) as shop:
        await ratios(shop, OLD_OPENAI, questions(15, 20, tokens=700))
        smaller, _ = await ratios(shop, OLD_OPENAI, questions(6, 20, seed=1))
    assert smaller > 3


@simulated
async def test_a_marker_changes_nothing_but_itself():
    async with shop_for(ANTHROPIC) as shop:
        await burst(shop, ANTHROPIC, text := document("a"))
        for call in shop.simulator.calls[-5:]:
            marked = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
            assert call.body == request_for(ANTHROPIC, text, call.prompt)[1] | {"system": [marked]}


@pytest.mark.parametrize("odd", [[], [None]], ids=["as usual", "with a stray item"])
@simulated
async def test_shared_tools_are_marked_only_on_a_last_one_that_is_a_tool(odd):
    async with shop_for(ANTHROPIC, workers=1) as shop:
        tools = [{"name": "find", "description": document("a"), "input_schema": {}}, *odd]
        for question in "ab":
            url, body = request_for(ANTHROPIC, question, question)
            assert not (await shop.post(url, body | {"tools": tools})).error
        assert (b"cache_control" in shop.simulator.calls[-1].raw) == (not odd)


@simulated
async def test_requests_with_markers_of_their_own_are_held_but_sent_as_they_came():
    async with shop_for(ANTHROPIC, workers=1) as shop:
        own = [{"type": "text", "text": document("a"), "cache_control": {"type": "ephemeral"}}]
        asked = [request_for(ANTHROPIC, own, f"q{n}") for n in range(10)]
        await asyncio.gather(*(shop.post(url, body).done for url, body in asked))
        calls = shop.simulator.calls
        assert {call.raw for call in calls} == {json.dumps(body).encode() for _, body in asked}
        assert sum(call.written_tokens > 0 for call in calls) == 1


@simulated
async def test_a_route_that_refuses_markers_answers_everyone_and_gets_no_more():
    api = OLD_OPENAI._replace(model="gpt-6-luna")
    async with shop_for(api) as shop:
        assert not any(each.error for each in await burst(shop, api, document("a")))
        assert 400 in [call.status for call in shop.simulator.calls]
        shop.simulator.reset()
        await burst(shop, api, document("b"))
        assert [call.status for call in shop.simulator.calls] == [200] * 10
        assert shop.simulator.stats.cached_tokens


@simulated
async def test_a_model_with_an_unknown_name_is_marked_once_it_charges_for_writes():
    api = APIS["OpenAI since 5.6"]._replace(model="my-deployment")
    async with shop_for(api, latency_s=1) as shop:
        await burst(shop, api, document("a"))
        assert sum(call.cached_tokens > 0 for call in shop.simulator.calls) >= 7


@simulated
async def test_markers_that_are_never_read_again_are_given_up():
    async with shop_for(ANTHROPIC, workers=1) as shop:
        for text, _ in questions(30, 1):
            for question in ("first", "second"):
                await through(shop, ANTHROPIC, text, question)
            await asyncio.sleep(60)
        assert any(call.written_tokens for call in shop.simulator.calls)
        assert not any(call.written_tokens for call in shop.simulator.calls[-20:])


async def spread_of(shop, requests):
    """The time from the provider's first answer to its last."""
    await asyncio.gather(*(each.done for each in requests))
    return max(each.ended_at for each in requests) - min(each.ended_at for each in requests)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"route": {"share_prefixes": False}}, [{}, {}]),
        ({}, [{"timeout_s": 15}, {"timeout_s": 15}]),
        ({"tenants": {"a": {}, "b": {}}}, [{"tenant": "a"}, {"tenant": "b"}]),
    ],
    ids=["turned off", "near its deadline", "another tenant"],
)
@simulated
async def test_some_requests_wait_for_no_other(settings, options):
    async with shop_for(OLD_OPENAI, workers=1, **settings) as shop:
        asked = [shop.question(OLD_OPENAI, document("a"), f"q{n}", **options[n]) for n in (0, 1)]
        assert await spread_of(shop, asked) < 0.1


@pytest.mark.parametrize(("timeout_s", "held_s"), [(600, 3), (86_400, 60)])
@simulated
async def test_a_slow_leader_holds_a_connected_caller_briefly_and_a_job_for_longer(
    timeout_s, held_s
):
    async with shop_for(OLD_OPENAI, workers=1, latency_s=60) as shop:
        ask = partial(shop.question, OLD_OPENAI, document("a"), timeout_s=timeout_s)
        assert await spread_of(shop, [ask("q0"), ask("q1")]) == pytest.approx(held_s, abs=0.1)


@simulated
async def test_when_the_leader_fails_the_next_one_leads():
    async def refuse_the_first(call, request):
        return error_for(call, 400) if call.number == 1 else None

    async with shop_for(OLD_OPENAI) as shop:
        await burst(shop, OLD_OPENAI, document("earlier"))
        shop.simulator.reset()
        shop.simulator.hook = refuse_the_first
        await burst(shop, OLD_OPENAI, document("a"))
        assert sum(call.cached_tokens > 0 for call in shop.simulator.calls) == 8


@simulated
async def test_nobody_waits_long_for_a_leader_whose_worker_has_died():
    async with shop_for(OLD_OPENAI, latency_s=20) as shop:
        ask = partial(shop.post, timeout_s=86_400)
        ask(*request_for(OLD_OPENAI, document("a"), "q0"), worker=0)
        await asyncio.sleep(2)
        follower, began = ask(*request_for(OLD_OPENAI, document("a"), "q1"), worker=1), now()
        await shop.workers[0].stop(killed=True)
        await follower
        assert 21 < now() - began < 30


@simulated
async def test_in_a_backlog_a_documents_questions_stay_together():
    work = sorted(questions(10, 8, tokens=1500), key=lambda pair: pair[1].split("-")[2])
    async with shop_for(OLD_OPENAI, workers=1, route={"rpm": 2}) as shop:
        ask = partial(through, shop, OLD_OPENAI, timeout_s=86_400)
        await shop.measure(ask, work, clients=len(work))
        # In the order of arrival, each document's turn would come after its cache had expired.
        assert sum(call.cached_tokens > 0 for call in shop.simulator.calls) == 70


@pytest.mark.parametrize("is_raised_later", [False, True])
@simulated
async def test_nobody_waits_for_a_leader_of_lower_priority(is_raised_later):
    async with shop_for(OLD_OPENAI, workers=1, route={"rpm": 6}) as shop:
        ask = partial(shop.question, OLD_OPENAI, timeout_s=3600)
        for n in range(50):
            ask(document(f"other {n}", 1000), "q")
        ask(document("a"), "leader")
        began, urgent = now(), ask(document("a"), "urgent", priority=5 if is_raised_later else 9)
        if is_raised_later:
            urgent.priority = 9
            shop.workers[0].dispatcher.submit(urgent)
        await urgent
        assert now() - began < 30


@simulated
async def test_a_long_line_for_a_server_with_slots_is_not_held(monkeypatch):
    """Each answer has all that are held considered again, which must not grow with a backlog."""
    monkeypatch.setattr("carpool.dispatch.discounts.tactics.Tactics.order", lambda *_: "serial")
    async with shop_for(OLD_OPENAI, workers=1) as shop:
        asked = [shop.question(OLD_OPENAI, document("a", 700), f"q{n}") for n in range(600)]
        assert 0 < sum(map(shop.workers[0].dispatcher.desk.holding.is_held, asked)) < 200


@simulated
async def test_the_hashes_on_control_cannot_be_made_without_the_routes_key(monkeypatch):
    async def published(key):
        monkeypatch.setenv("MAIN_KEY", key)
        async with shop_for(OLD_OPENAI, route={"api_key_env": "MAIN_KEY"}) as shop:
            await burst(shop, OLD_OPENAI, document("a"), size=1)
            visits = (getattr(read_message(data), "visits", ()) for _, data in shop.log)
            return {key for each in visits for visit in each for key in visit.keys}

    first, again, other = [await published(key) for key in ("one", "one", "two")]
    assert first and first == again and first.isdisjoint(other)
