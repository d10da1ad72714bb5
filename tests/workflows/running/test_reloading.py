"""One real `carpool up`, whose settings and secrets change under it."""

import asyncio
import json
from itertools import count

import pytest

from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.rigs.company import bearer, held, logs, one_up, outcomes, prompts_of, put, submit
from tests.rigs.webhooks import SECRET, signed


@pytest.fixture
def acme(tmp_path):
    return {"api_key_file": put(tmp_path / "acme.key", "acme-1")}


async def test_no_request_fails_through_four_changes(kafka, provider, tmp_path, acme):
    provider.latency_s = 0.05
    acme["key_files"] = {"ci": put(tmp_path / "ci.key", "ci-1")}
    route = {"max_concurrency": 8}
    async with one_up(kafka, provider, tmp_path, tenants={"acme": acme}, route=route) as running:
        cluster, up = running
        answers, numbers, done = [], count(), asyncio.Event()

        async def ask(key):
            return (await cluster.post(CHAT, chat(f"Ask {next(numbers)}"), bearer(key))).status

        async def traffic():
            while not done.is_set():
                answers.append(await ask("acme-1"))

        async def a_while():
            enough = len(answers) + 40
            await eventually(lambda: len(answers) > enough)

        callers = asyncio.gather(*(traffic() for _ in range(16)))
        await eventually(lambda: provider.stats.peak_concurrency > 4)

        bolt = {"api_key_file": put(tmp_path / "bolt.key", "bolt-1")}
        cluster.configure(tenants={"acme": acme, "bolt": bolt})
        assert await ask("bolt-1") == 401
        assert "reloaded" in await up.reload()
        assert await ask("bolt-1") == 200

        put(tmp_path / "ci.key", "ci-2")
        await logs(up, "secrets are read again")
        assert (await ask("ci-1"), await ask("ci-2")) == (401, 200)

        main = cluster.values["routes"]["main"] | {"max_concurrency": 4}
        cluster.configure(routes={"main": main}, worker={"max_calls": 7})
        assert "worker.max_calls" in await up.reload()
        await a_while()
        provider.stats.peak_concurrency = 0
        await a_while()

        cluster.config.write_text(cluster.config.read_text() + "\n[tenants.oops\n")
        assert "is not valid TOML" in await up.reload()
        cluster.configure(tenants={"acme": acme, "cog": {"api_key_file": "missing.key"}})
        assert "missing.key, which cannot be read" in await up.reload()
        await a_while()
        assert await ask("bolt-1") == 200

        done.set()
        await callers
        assert set(answers) == {200}
        assert provider.stats.peak_concurrency == 4
        assert len(prompts_of(provider)) == len(set(prompts_of(provider)))


async def test_a_route_that_moves_takes_its_queue_and_only_its_own_key(
    kafka, provider, tmp_path, acme
):
    provider.api_key, key_file = "old-1", tmp_path / "provider.key"
    route = {"api_key_file": put(key_file, "old-1"), "max_concurrency": 2}
    async with (
        Simulator(api_key="new-1") as other,
        one_up(kafka, provider, tmp_path, tenants={"acme": acme}, route=route, grace_s=0.1) as both,
    ):
        cluster, up = both

        # A token that expires is followed, even while the settings file is broken.
        cluster.config.write_text(cluster.config.read_text() + "\n[oops\n")
        put(key_file, provider_key := "old-2")
        provider.api_key = provider_key
        await logs(up, "secrets are read again")
        assert (await cluster.post(CHAT, chat("Stored"), bearer("acme-1"))).status == 200

        release = held(provider)
        jobs = await submit(cluster, "acme-1", [f"Job {n}" for n in range(20)])
        await provider.wait_for_calls(3)
        cluster.configure(routes={"main": route | {"base_url": f"{other.url}/v1"}})
        put(key_file, "new-1")
        await logs(up, "Send SIGHUP to take both together")
        assert "reloaded" in await up.reload()
        await other.wait_for_calls(18)
        release.set()

        assert {each.status for each in await outcomes(cluster, "acme-1", jobs)} == {200}
        assert sorted(prompts_of(provider)[1:] + prompts_of(other)) == sorted(
            f"Job {n}" for n in range(20)
        )
        again = await cluster.post(CHAT, chat("Stored"), bearer("acme-1"))
        assert again.headers["x-carpool-served"] == "called"
        assert {call.headers["authorization"] for call in provider.calls} == {"Bearer old-2"}
        assert {call.headers["authorization"] for call in other.calls} == {"Bearer new-1"}


@pytest.mark.long
async def test_prices_budgets_webhooks_and_routes_change(kafka, provider, tmp_path, acme):
    async with one_up(kafka, provider, tmp_path, tenants={"acme": acme}) as (cluster, up):
        hook = {"scheme": "standard", "tenant": "acme", "body": chat("{{ payload.text }}")}
        cluster.configure(
            prices={"*": {"call": 1}},
            tenants={"acme": acme | {"budget_usd": 2}},
            webhooks={"desk": hook | {"secret_file": put(tmp_path / "hook.key", SECRET)}},
            routes={"renamed": cluster.values["routes"]["main"]},
        )
        assert "reloaded" in await up.reload()

        body = json.dumps({"text": "From a webhook"}).encode()
        assert (await cluster.post("/webhooks/desk", body, signed("standard", body))).status == 202
        (reply,) = await cluster.replies(1, tenant="acme")
        assert (reply["route"], reply["usd"]) == ("renamed", 1)
        assert said((await cluster.post(CHAT, chat("Second"), bearer("acme-1"))).json)
        refused = await cluster.post(CHAT, chat("Third"), bearer("acme-1"))
        assert refused.json["error"]["code"] == "budget_exhausted"


@pytest.mark.long
async def test_a_key_file_that_is_emptied_opens_nothing(kafka, provider, tmp_path, acme):
    async with one_up(kafka, provider, tmp_path, tenants={"acme": acme}) as (cluster, up):
        put(tmp_path / "acme.key", "")
        await logs(up, "acme.key, which is empty")

        assert (await cluster.post(CHAT, chat("Hi"), bearer("acme-1"))).status == 200
        assert (await cluster.post(CHAT, chat("Hi"))).status == 401
