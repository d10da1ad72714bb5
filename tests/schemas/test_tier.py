"""Who may choose the tier, and that it changes no fingerprint."""

import pytest

from carpool.schemas.errors import Refusal
from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.schemas.settings.models import Settings

SETTINGS = {
    "routes": {"main": {"base_url": "http://main/v1"}},
    "tenants": {"plain": {}, "thrifty": {"tier": "economy"}},
    "workloads": {"night": {"tier": "economy"}, "live": {"tier": "standard"}},
}


def plan(**options):
    planner = Planner(Settings.model_validate(SETTINGS).policy())
    body = b'{"model":"m","temperature":0,"messages":[]}'
    return planner.plan(wire.write_options({"url": "/v1/chat/completions"} | options), body)


@pytest.mark.parametrize(
    ("options", "economy"),
    [
        ({"tenant": "plain"}, False),
        ({"tenant": "plain", "tier": "economy"}, True),
        ({"tenant": "plain", "workload": "night"}, True),
        ({"tenant": "plain", "workload": "night", "tier": "standard"}, False),
        ({"tenant": "thrifty"}, True),
        ({"tenant": "thrifty", "workload": "live"}, False),
    ],
)
def test_the_request_outranks_its_workload_and_that_its_tenant(options, economy):
    assert plan(**options).resolved.economy is economy


def test_both_tiers_have_one_fingerprint():
    assert plan(tenant="plain", tier="economy").fingerprint == plan(tenant="plain").fingerprint


def test_an_unknown_tier_is_refused_by_name():
    with pytest.raises(Refusal, match="tier"):
        plan(tenant="plain", tier="flex")


def test_settings_that_name_no_tier_publish_none():
    routes = {"routes": SETTINGS["routes"]}
    assert "tier" not in Settings.model_validate(routes).policy().model_dump_json()
