"""The disk budget and `purge --history`, on a broker of their own."""

import asyncio
import json
import secrets
import time

import pytest

from carpool.schemas.settings.models import Settings
from carpool.transport.broker import Broker
from carpool.transport.patches.batches import stored_batches
from carpool.workflows.admin.purging import purge
from carpool.workflows.disk import budget
from carpool.workflows.disk.budget import trim
from carpool.workflows.disk.usage import segments
from carpool.workflows.ingest import EmbedJob, run_job
from carpool.workflows.running.parts import serving
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said
from tests.rigs.commands import home as home
from tests.rigs.commands import run
from tests.workflows.ingest.rig import corpus

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    small = {"log.segment.bytes": str(2**20), "log.segment.delete.delay.ms": "200"}
    folder = tmp_path_factory.mktemp("data") / "kafka"
    with Broker(folder, auth=False, properties=small, brief=True) as running:
        yield running


@pytest.fixture
def data(broker):
    return broker.data_dir.parent


def files_with(folder, text):
    paths = (each for each in folder.rglob("*") if each.is_file() and "index" not in each.suffix)
    return [each for each in paths if any(text.encode() in part for part in contents_of(each))]


def contents_of(path):
    """Its bytes and, since a log segment's batches may be compressed, its records' values."""
    yield (data := path.read_bytes())
    if path.parent.parent.name == "topics" and ".log" in path.suffixes:
        yield from (each.value or b"" for batch in stored_batches(data) for each in batch)


def holding(provider, word):
    release = asyncio.Event()

    async def hook(call, request):
        if word in call.prompt:
            await release.wait()

    provider.hook = hook
    return release


async def test_history_goes_from_the_disk_of_a_running_carpool(broker, provider, data):
    secret = f"secret-{secrets.token_hex(4)}"
    options = {"route": {"embedding_ttl_s": 3600}, "gateways": 0}
    async with Cluster(broker.address, provider.url, data, **options) as cluster:
        client, provider.latency_s = await cluster.client(), 0.6  # So that it is journalled.
        await client.chat(chat(secret))
        await client.embed("sim-embed", [f"{secret} {n}" for n in range(50)])
        await client.chat(chat(f"{secret}, cached for long"), cache_ttl_s=3600)
        await eventually(lambda: files_with(data / "index", secret))

        done = await purge(cluster.settings, data, tenant=None, model=None, history=True)

        assert files_with(data, secret) == []
        assert done.remains[0].startswith("Dead letters")
        assert await cluster.records(cluster.topics.kept) == []
        assert (await client.chat(chat(secret))).served == "called"


@pytest.mark.long
async def test_purging_history_breaks_no_promise(broker, provider, data):
    secret, waiting = f"secret-{secrets.token_hex(4)}", "unfinished " + "x" * 5000
    async with Cluster(broker.address, provider.url, data, processes=True, gateways=0) as cluster:
        client = await cluster.client()
        await client.chat(chat(secret))
        await client.chat(chat("paid once"), idempotency_key="once")
        await asyncio.sleep(6)  # What came just before unfinished work stays with it.
        release = holding(provider, "unfinished")
        job = await client.submit(CHAT, chat(waiting))

        done = await purge(cluster.settings, data, tenant=None, model=None, history=True)

        requests = await cluster.records(cluster.topics.requests)
        assert not [each for each in requests if secret.encode() in each.value]
        assert [each.split()[0] for each in done.remains[:2]] == ["Unfinished", "Answers"]
        await cluster.workers.pop().kill()
        release.set()
        await cluster.add_worker()
        assert said((await eventually(lambda: client.poll(job))).body) == answer_for(waiting)
        provider.reset()
        assert (await client.chat(chat("paid once"), idempotency_key="once")).served == "cached"
        await client.chat(chat(secret))
        assert [call.prompt for call in provider.calls] == [secret]
        assert await cluster.records(cluster.topics.dead_letters) == []


async def test_the_budget_drops_the_oldest_history_and_stops_at_unfinished_work(
    broker, provider, data
):
    def size():
        return sum(each.size for each in segments(data))

    async def prompts():
        records = await cluster.records(cluster.topics.requests)
        return [json.loads(each.value)["body"]["messages"][0]["content"][:6] for each in records]

    async def ask(name, count):
        for number in range(count):
            await client.chat(chat(f"{name} {number} {secrets.token_urlsafe(300_000)}"))

    options = {"gateways": 0, "kafka_settings": {"partitions": 1}}
    async with Cluster(broker.address, provider.url, data, **options) as cluster:
        # With its space, since the random prompts often have those four letters.
        client, release = await cluster.client(), holding(provider, "held ")
        await client.chat(chat("paid once"), idempotency_key="once", share="never")
        await ask("old", 10)
        await asyncio.sleep(6)  # What came just before unfinished work stays with it.
        held = asyncio.ensure_future(client.chat(chat("held " + "x" * 5000)))
        await ask("new", 6)

        room = size() - 2**20
        assert await trim(data, broker.address, room, before=time.time()) == 0
        await eventually(lambda: size() <= room + 2**16)
        assert await trim(data, broker.address, 0, before=0) > 0
        assert "old 7 " in await prompts()

        assert await trim(data, broker.address, 0, before=time.time()) > 0
        left = await prompts()
        assert "old 7 " not in left and {"held x", "new 0 "} <= set(left)
        assert len(await cluster.records(cluster.topics.kept)) == 1
        release.set()
        assert (await held).status == "ok"


@pytest.mark.long
async def test_the_commands_say_what_is_held_and_free_it_with_no_carpool_running(provider, home):
    provider.dimensions, secret = 1536, secrets.token_hex(8)
    (home / "texts.txt").write_text("".join(f"{secret} {n}\n" for n in range(3000)))
    (home / "carpool.toml").write_text("[routes.main]\nembedding_ttl_s = 3600\n")
    upstream = "--upstream", provider.url
    embed = "embed", "texts.txt", "--model", "sim-embed", "--out", "out.parquet", *upstream
    assert f"MB in {home / 'data'} (" in (await run(*embed)).out
    assert "vectors and long-lived answers 1" in (await run("doctor", *upstream)).out
    assert json.loads((await run(*embed, "--dry-run", "--json")).out)["paid_for"] == 3000
    (home / "carpool.toml").unlink()

    assert files_with(home / "data" / "kafka", f"{secret} 2999")
    said = (await run("purge", "--all")).out
    assert "vectors for up to 30 days. `carpool purge --history` deletes them" in said
    ran = await run("purge", "--history", "--json")

    done = json.loads(ran.out)
    assert done["freed_bytes"] > 2 * 3000 * 1536 * 4 and files_with(home / "data", secret) == []
    assert done["held"]["bytes"]["stored"] + done["held"]["bytes"]["index"] < 2**20
    assert json.loads((await run(*embed, "--json")).out)["sent"] == 3000


@pytest.mark.long
async def test_the_embedded_broker_keeps_to_its_budget_by_itself(provider, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_SETTLED_S", 0)
    monkeypatch.setattr(budget, "_CHECK_S", 0.5)
    provider.dimensions, texts = 1536, [f"text {number}" for number in range(30_000)]
    routes = {"main": {"base_url": f"{provider.url}/v1"}}
    settings = Settings(routes=routes, kafka={"partitions": 1, "disk_mb": 100})

    def is_within_budget():
        lasting = [each.size for each in segments(tmp_path) if "transient" not in each.topic]
        return sum(lasting) <= 100 * 2**20

    async with serving(settings, tmp_path, gateway=False, kafka_port=0):
        source, _ = corpus(tmp_path, texts)
        for _ in range(2):
            job = EmbedJob(source, tmp_path / "out.parquet", model="sim-embed")
            await run_job(job, settings=settings, data_dir=tmp_path)
            await eventually(is_within_budget)
    assert provider.stats.inputs <= len(texts) + 1  # The index has what the log has dropped.


async def test_a_purge_says_that_the_owners_of_ids_remain(broker, provider, data):
    options = {"tenants": {"a": {}, "b": {}}, "route": {"allow_state": False}, "gateways": 0}
    async with Cluster(broker.address, provider.url, data, **options) as cluster:
        done = await purge(cluster.settings, data, tenant="a", model=None)
    assert "`owners`" in done.remains[-1]
