"""Queued work ends when its key or tenant is removed, or an operator cancels it."""

import asyncio
import json

import pytest

from carpool.schemas.events.records import FORWARDED, header
from carpool.streams.core.state.publisher import PROBE
from tests.rigs.cluster import CHAT, chat, eventually
from tests.rigs.company import bearer, held, logs, one_up, outcomes, prompts_of, put, submit
from tests.rigs.scenes import all_committed
from tests.rigs.webhooks import SECRET, signed

ONE_AT_A_TIME = {"max_concurrency": 1}


@pytest.fixture
def tenants(tmp_path):
    def keys(*names):
        return {"key_files": {name: put(tmp_path / f"{name}.key", name) for name in names}}

    return {"acme": keys("ann", "bob", "cy"), "bolt": keys("dee")}


def named(name, count):
    return [f"{name} {n}" for n in range(count)]


def codes(responses):
    return {each.json["error"]["code"] if each.status != 200 else "ok" for each in responses}


async def block(cluster, provider, key="ann"):
    """Fill the route's only slot with a job, so that all else is queued."""
    release = held(provider)
    job = await submit(cluster, key, ["Blocker"])
    await provider.wait_for_calls(1)
    return release, job


async def test_removed_keys_and_tenants_spend_no_more(kafka, provider, tmp_path, tenants):
    async with one_up(kafka, provider, tmp_path, tenants=tenants, route=ONE_AT_A_TIME) as both:
        cluster, up = both
        release, running = await block(cluster, provider, "bob")
        rotated = await submit(cluster, "ann", named("ann", 10))
        removed = await submit(cluster, "bob", named("bob", 150))
        cancelled = await submit(cluster, "cy", named("cy", 10))

        put(tmp_path / "ann.key", "ann-2")
        await logs(up, "secrets are read again")
        del tenants["acme"]["key_files"]["bob"]
        cluster.configure(tenants=tenants)
        assert "reloaded" in await up.reload()
        ran = await cluster.cli("cancel", "--key", "cy")
        assert "the tenant acme and the key cy" in ran.out
        assert codes(await outcomes(cluster, "cy", removed + cancelled)) == {"cancelled"}
        later = await submit(cluster, "cy", ["cy later"])
        release.set()

        assert codes(await outcomes(cluster, "ann-2", running + rotated + later)) == {"ok"}
        assert sorted(prompts_of(provider)) == ["Blocker", *named("ann", 10), "cy later"]

        provider.reset()
        release, running = await block(cluster, provider, "cy")
        waiting = asyncio.create_task(cluster.post(CHAT, chat("dee waits"), bearer("dee")))
        await submit(cluster, "dee", named("dee", 10))
        later = await submit(cluster, "cy", ["cy last"])
        cluster.configure(tenants={"acme": tenants["acme"]})
        assert "reloaded" in await up.reload()
        assert "Unknown tenant" in (await waiting).json["error"]["message"]
        release.set()

        assert codes(await outcomes(cluster, "cy", running + later)) == {"ok"}
        assert prompts_of(provider) == ["Blocker", "cy last"]


@pytest.mark.long
async def test_a_cancel_reaches_callers_webhooks_and_parked_work(
    kafka, provider, tmp_path, tenants
):
    hook = {"scheme": "standard", "tenant": "acme", "body": chat("{{ payload.text }}")}
    hook["secret_file"] = put(tmp_path / "hook.key", SECRET)
    values = {"tenants": tenants, "webhooks": {"desk": hook}, "worker": {"memory_mb": 8}}
    async with one_up(kafka, provider, tmp_path, route=ONE_AT_A_TIME, **values) as (cluster, _):
        release, _ = await block(cluster, provider)
        event = {"v": 1, "tenant": "acme", "url": CHAT}
        await cluster.produce(
            *(event | {"id": n, "caller": "loop", "body": chat(f"loop {n}")} for n in range(5)),
            event | {"id": "kept", "caller": "other", "body": chat("other")},
        )
        body = json.dumps({"text": "hooked"}).encode()
        await cluster.post("/webhooks/desk", body, signed("standard", body))
        jobs = await submit(cluster, "dee", named("dee" * 5000, 200))

        async def some_are_parked():
            return any(each.backlog for each in await cluster.reports())

        await eventually(some_are_parked)
        for whose in (("--caller", "loop"), ("--caller", "webhook:desk"), ("--tenant", "bolt")):
            assert (await cluster.cli("cancel", *whose)).code == 0
        assert codes(await outcomes(cluster, "dee", jobs)) == {"cancelled"}
        release.set()

        replies = await cluster.replies(8, tenant="acme")
        ended = [(each["caller"], each["status"]) for each in replies]
        assert ended.count(("loop", "cancelled")) == 5
        assert {("webhook:desk", "cancelled"), ("other", "ok")} <= set(ended)
        assert sorted(prompts_of(provider)) == ["Blocker", "other"]


@pytest.mark.long
async def test_what_is_removed_or_cancelled_while_carpool_is_down(
    kafka, provider, tmp_path, tenants
):
    async with one_up(kafka, provider, tmp_path, tenants=tenants, route=ONE_AT_A_TIME) as running:
        cluster, up = running
        release, _ = await block(cluster, provider)
        kept = await submit(cluster, "ann", named("ann", 3))
        ended = await submit(cluster, "bob", named("bob", 10))
        ended += await submit(cluster, "cy", named("cy", 10))
        await up.stop()
        release.set()

        del tenants["acme"]["key_files"]["bob"]
        cluster.configure(tenants=tenants)
        assert (await cluster.cli("cancel", "--tenant", "acme", "--key", "cy")).code == 0
        secret = await cluster.cli("cancel", "--key", "sk-secret")
        assert (secret.code, "sk-secret" in secret.err) == (1, False)
        assert "Say whose" in (await cluster.cli("cancel")).err
        await up.start(cluster, "up")

        assert codes(await outcomes(cluster, "ann", ended)) == {"cancelled"}
        assert codes(await outcomes(cluster, "ann", kept)) == {"ok"}
        assert set(prompts_of(provider)) == {"Blocker", *named("ann", 3)}


@pytest.mark.long
async def test_a_removed_keys_running_jobs_get_their_answers_through_a_move(
    kafka, provider, tmp_path, tenants
):
    async with one_up(kafka, provider, tmp_path, tenants=tenants, grace_s=60) as (cluster, up):
        release = held(provider)
        running = await submit(cluster, "bob", named("bob", 12))
        await provider.wait_for_calls(12)
        del tenants["acme"]["key_files"]["bob"]
        cluster.configure(tenants=tenants)
        assert "reloaded" in await up.reload()
        await cluster.add_worker()

        async def probes_are_read():
            records = await cluster.records(cluster.topics.requests)
            return any(header(each, FORWARDED) == PROBE for each in records)

        await eventually(probes_are_read)
        await all_committed(cluster)
        release.set()
        assert codes(await outcomes(cluster, "ann", running)) == {"ok"}
        assert len(provider.calls) == 12
