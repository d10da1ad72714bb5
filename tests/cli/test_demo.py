import json
import re

import aiohttp
import pytest

from carpool.schemas.dialects.anthropic import Anthropic
from carpool.schemas.dialects.base import Service
from carpool.workflows.demo.bursts import bursts_for
from carpool.workflows.demo.comparison import comparing
from tests.rigs.cluster import eventually
from tests.rigs.commands import free_port, invoke, run, running
from tests.rigs.commands import home as home

pytestmark = pytest.mark.usefixtures("home")


@pytest.mark.long
async def test_live_traffic_flows_until_ctrl_c_which_leaves_nothing_behind(home):
    async with running("demo", "--live", "--requests", 100) as demo:
        url = (await demo.says(r"dashboard is at (\S+)/ "))[1]
        async with aiohttp.ClientSession(url, raise_for_status=True) as http:

            async def requests():
                lines = (await (await http.get("/metrics")).text()).splitlines()
                counts = (line for line in lines if line.startswith("carpool_requests_total"))
                return sum(float(line.split()[-1]) for line in counts)

            before = await requests()

            async def grown():
                return await requests() > before + 20

            await eventually(grown)
            assert (await http.get("/")).content_type == "text/html"
        ran = await demo.interrupt()

    assert (ran.code, ran.err) == (0, "")
    assert "The provider is simulated" in ran.out
    assert "With Carpool" in ran.out
    assert re.search(r"Edits and deletes +310\n.*left stale +0\n", ran.out, re.S)
    assert not list((home / "tmp").iterdir())


async def test_a_real_provider_gets_a_small_burst_and_the_users_settings_are_not_used(
    home, provider
):
    provider.api_key = "sk-for-the-demo"
    (home / "carpool.toml").write_text("not TOML")
    env = {
        "CARPOOL_UPSTREAM_KEY": provider.api_key,
        "CARPOOL_KAFKA__BOOTSTRAP_SERVERS": f"127.0.0.1:{free_port()}",
    }
    models = "--model", "some-chat", "--embedding-model", "some-embed"

    ran = await run("demo", "--json", "--upstream", provider.url, *models, env=env)

    assert ran.code == 0, ran.err
    report = json.loads(ran.out)
    assert report["simulated"] is False
    duplicates, ingestion = report["bursts"]["duplicates"], report["bursts"]["ingestion"]
    assert (duplicates["direct"]["calls"], duplicates["carpool"]["calls"]) == (10, 2)
    sides = [burst[side] for burst in (duplicates, ingestion) for side in ("direct", "carpool")]
    assert [side["answered"] for side in sides] == [10] * 4
    billed = provider.stats
    assert sum(side["calls"] for side in sides) == billed.calls
    assert sum(side["tokens"] for side in sides) == billed.prompt_tokens + billed.completion_tokens
    assert not any("temperature" in call.body for call in provider.calls)
    assert not (home / "data").exists()
    assert not list((home / "tmp").iterdir())


@pytest.mark.long
async def test_a_provider_of_another_api_gets_the_headers_that_it_needs(provider, monkeypatch):
    provider.api_key = "sk-for-the-demo"
    monkeypatch.setenv("CARPOOL_UPSTREAM_KEY", provider.api_key)
    monkeypatch.setattr(Anthropic, "service", Service("127.0.0.1", provider.url, key_variables=()))

    async with comparing(bursts_for(4, "claude", None), upstream=provider.url) as comparison:
        ((_, direct, shared),) = comparison.results

    assert (direct["answered"], shared["answered"], shared["calls"]) == (4, 4, 2)
    assert {call.headers["x-api-key"] for call in provider.calls} == {provider.api_key}


async def test_a_wrong_key_ends_the_demo_before_kafka_starts_and_is_not_shown(provider):
    provider.api_key = "right"
    env = {"CARPOOL_UPSTREAM_KEY": "sk-wrong-key"}

    ran = await run("demo", "--upstream", provider.url, "--model", "m", env=env)

    assert ran.code == 1
    assert "HTTP 401" in ran.err
    assert "sk-wrong-key" not in ran.err
    assert "Kafka" not in ran.out


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--upstream http://127.0.0.1", "needs --model"),
        ("--model m", "need --upstream"),
        ("--upstream http://127.0.0.1 --model m --live", "spend without end"),
    ],
)
def test_flags_that_do_not_go_together(flags, why):
    ran = invoke("demo", *flags.split())
    assert ran.code == 2
    assert why in ran.err
