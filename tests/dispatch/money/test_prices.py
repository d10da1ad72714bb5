"""Costs that match the invoice, and reports that add up."""

from datetime import UTC, datetime

import pytest

from carpool.dispatch.money.list_prices import list_price
from carpool.schemas.settings.prices import Price, Usage
from carpool.schemas.settings.routes import Route
from carpool.schemas.stored.audit import Attempt, AuditRecord, Outcome
from carpool.schemas.stored.tally import Tally
from carpool.workflows.history.report import Report, figures_of
from tests.dispatch.rig import Provider, Reply, Rig, completion, simulated

OPENAI = "https://api.openai.com/v1"
PRICE = {"input": 10, "cached_input": 1, "cache_write": 12.5, "output": 40}


async def attempt_for(reply, price=PRICE, **request):
    async with Rig(Provider(lambda call: reply), prices={"m": price} if price else {}) as rig:
        await (sent := rig.send(**request))
        return sent.attempts[0]


@pytest.mark.parametrize(
    "extra",
    [
        {"usage": {"prompt_tokens_details": {"cached_tokens": 99_000}}},
        {"usage": {"prompt_cache_hit_tokens": 99_000}},
        {"usage": {}, "timings": {"cache_n": 99_000}},
    ],
)
@simulated
async def test_cached_tokens_have_the_cached_price(extra):
    body = completion("a").body | extra
    body["usage"] = body["usage"] | {"prompt_tokens": 100_000}
    attempt = await attempt_for(Reply(body=body))
    assert (attempt.usd, attempt.prefix_usd) == pytest.approx((0.109, 0.891))
    assert not (attempt.estimated or attempt.unpriced)


@simulated
async def test_guesses_and_missing_prices_are_marked_and_each_image_counts():
    guessed = await attempt_for(completion("some words", tokens=None))
    assert guessed.estimated and guessed.usd
    assert (await attempt_for(completion("a"), price=None)).unpriced
    four = Reply(body={"data": [{"url": "https://images.example/a.png"}] * 4})
    asked = {"url": "/v1/images/generations", "body": {"prompt": "a"}}
    assert (await attempt_for(four, {"call": 0.04}, **asked)).usd == pytest.approx(0.16)


def test_writes_tiers_and_long_prompts():
    price = Price.model_validate(PRICE | {"long": {"over_tokens": 10**6, "input": 20}})
    assert price.cost(Usage(tokens_in=10**6, written=10**6, tier="batch")) == 6.25
    assert price.cost(Usage(tokens_in=10**6, written=10**6, written_1h=10**6)) == 20
    assert price.cost(Usage(tokens_in=2 * 10**6)) == 40
    assert price.cost(Usage(tokens_in=10**6, cached=10**7, written=10**7)) == 1


def test_list_prices_have_dates_and_hold_only_at_the_providers_own_address():
    def on(month, url=OPENAI, model="gpt-5.6-sol"):
        return list_price(url, model, datetime(2026, month, 15, tzinfo=UTC).timestamp())

    assert (on(10).input, on(12).input) == (4, 5)
    assert (on(12).cached_input, on(12).cache_write, on(12).flex, on(12).long.input) == (
        0.5,
        6.25,
        0.5,
        10,
    )
    assert on(12, url="https://llm.example/v1") is on(12, model="made-up") is None


def test_routes_offer_the_tiers_of_their_address():
    assert Route(base_url=OPENAI).tiers == ("flex", "batch")
    assert Route(base_url="https://api.groq.com/openai/v1").tiers == ("batch",)
    assert Route(base_url=OPENAI, economy=[]).tiers == Route(base_url="http://own/v1").tiers == ()
    with pytest.raises(ValueError, match="no flex tier"):
        Route(kind="anthropic", base_url="https://api.anthropic.com", economy="flex")


def record(kind, *served, at=0):
    requests = [Outcome(caller="c", id="i", result=way, key_name=key) for key, way in served]
    made = AuditRecord(v=1, kind=kind, at=at, tenant="t", requests=requests, model="m", usd=1)
    if kind == "flight":
        attempt = Attempt(id="a", route="r", model="m", at=at, waited_s=0, usd=1, tier_factor=0.5)
        made.attempts, made.fan_out = [attempt], len(requests)
    return made


def test_a_reports_rows_add_up_to_what_was_spent_and_saved():
    records = [
        record("flight", ("a", "called"), ("b", "joined")),
        record("flight", ("b", "joined"), ("a", "joined")),  # The one that began it has left.
        record("hits", ("a", "cached"), ("b", "cached"), at=86_400),
    ]
    report, total = Report("key,day"), Tally()
    for each in records:
        report.add(each)
        total.add(each)
    assert {names: (row.usd, row.avoided_usd) for names, row in report.rows()} == {
        ("a", "1970-01-01"): (1, 1),
        ("b", "1970-01-01"): (1, 1),
        ("a", "1970-01-02"): (0, 1),
        ("b", "1970-01-02"): (0, 1),
    }
    assert figures_of(report.total()) == figures_of(total)
    assert total.saved_usd == {"shared": 4, "merged": 0, "prefix": 0, "tier": 2}
    with pytest.raises(ValueError, match="'colour'"):
        Report("key,colour")


@pytest.mark.parametrize(
    ("url", "model"),
    [
        (OPENAI, "gpt-audio"),
        ("https://generativelanguage.googleapis.com", "gemini-2.5-flash-image"),
    ],
)
def test_a_model_whose_sound_or_pictures_cost_more_than_its_text_has_no_list_price(url, model):
    assert list_price(url, model, datetime(2026, 12, 15, tzinfo=UTC).timestamp()) is None


@simulated
async def test_a_list_price_is_reported_but_opens_no_budget(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    values = {"prices": {"m": PRICE}, "tenants": {"capped": {"budget_usd": 1}, "free": {}}}
    async with Rig(Provider(), main={"base_url": OPENAI}, **values) as rig:
        assert (await rig.send({"model": "gpt-5.4"}, tenant="free")).usd
        assert (await rig.send({"model": "gpt-5.4"}, tenant="capped")).error.code == "forbidden"
