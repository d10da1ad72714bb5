"""Tenants on different routes may still be in one provider account."""

import json

import pytest

from carpool.schemas.errors import Refusal
from carpool.schemas.planning.planner import planner_for
from carpool.schemas.settings.models import Settings
from tests.schemas.planning import RESPONSES, checked, plan

FOLLOW_UP = {"model": "m", "input": "And then?", "previous_response_id": "resp_of_a"}
URL = "https://provider.example/v1"


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for variable, key in {"ONE": "secret-1", "COPY": "secret-1\n", "TWO": "secret-2"}.items():
        monkeypatch.setenv(variable, key)


def route(url=URL, key=None, **more):
    return {"base_url": url, "api_key_env": key, **more}


def settings_of(first, second, routes_of_a=("first",), **more):
    tenants = {"a": {"routes": list(routes_of_a)}, "b": {"routes": ["second"]}}
    return Settings(routes={"first": first, "second": second, **more}, tenants=tenants)


def published(first, second):
    return settings_of(first, second).policy().model_dump_json().encode()


def follow_up(settings):
    return checked(FOLLOW_UP, RESPONSES, settings, tenant="b")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (route(key="ONE"), route(key="ONE")),
        (route(key="UNSET"), route(key="UNSET")),
        (route(key="ONE"), route("https://eu.provider.example/v1/", key="COPY")),
        (route(), route("https://PROVIDER.example.:443/v1/")),
        (route("http://localhost:8000/v1"), route("http://127.0.0.1:8000/v1", key="ONE")),
    ],
)
def test_stored_state_is_refused_across_two_routes_to_one_account(first, second):
    with pytest.raises(Refusal, match="allow_state"):
        follow_up(settings_of(first, second))
    assert follow_up(settings_of(first, second | {"allow_state": True}))


def test_a_fallback_into_the_account_counts():
    first, second = route(key="TWO", fallback=["spare"]), route(key="ONE")
    with pytest.raises(Refusal, match="allow_state"):
        follow_up(settings_of(first, second, ["first", "spare"], spare=route(key="COPY")))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (route(key="ONE"), route(key="TWO")),
        (route("http://localhost:8000/v1"), route("http://localhost:8001/v1")),
    ],
)
def test_separate_accounts_keep_their_state_and_the_released_policy(first, second):
    assert follow_up(settings_of(first, second))
    assert b"shares_account" not in published(first, second)


def test_the_policy_says_nothing_of_the_keys_and_keeps_the_fingerprints():
    apart, together = (published(route(key="ONE"), route(key=key)) for key in ("TWO", "COPY"))
    assert json.loads(together.replace(b',"shares_account":true', b"")) == json.loads(apart)
    body = {"model": "m", "input": "Hi"}
    plans = [plan(body, RESPONSES, by=planner_for(each), tenant="b") for each in (apart, together)]
    assert plans[0].fingerprint == plans[1].fingerprint
