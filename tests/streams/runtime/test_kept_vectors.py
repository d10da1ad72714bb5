"""Vectors that workers keep: reuse across moves and restarts, and purging."""

import asyncio
import shutil

from carpool.schemas.stored.audit import read_audit
from carpool.schemas.stored.column_audit import expanded
from carpool.schemas.stored.results import read_result
from tests.rigs.cluster import CHAT, chat, eventually
from tests.workflows.ingest.rig import EMBEDDINGS, Rig, texts, vectors_for

KEPT = {"embedding_ttl_s": 86_400}


async def test_kept_vectors_survive_moves_and_restarts_but_not_a_purge(carpool, provider):
    cluster = await carpool(route=KEPT, aliases={"short": "sim-embed"})
    rig, own, other = Rig(cluster, provider), texts(200), texts(10)

    async def billed_for(inputs, model="sim-embed"):
        provider.reset()
        assert await rig.embed(inputs, model=model) == vectors_for(inputs)
        return rig.billed

    assert await billed_for(own) == 200
    assert await billed_for(other, "text-embedding-3-small") == 10
    await cluster.add_worker()
    await cluster.balanced(2)
    own[:2] = texts(2)
    assert await billed_for(own) == 2

    await asyncio.gather(*(cluster.workers.pop().stop() for _ in range(2)))
    await cluster.add_worker()  # Its index lacks what the other worker stored.
    own[:20] = texts(20)
    assert await billed_for(own) == 20

    await rig.purge("--model", "short")
    assert await billed_for(own[:100]) == 100
    await cluster.workers.pop().stop()
    shutil.rmtree(cluster.folder / "index")
    await cluster.add_worker()  # The purged vectors are still in the topic that it reads.
    assert await billed_for(own) == 100
    assert await billed_for(other, "text-embedding-3-small") == 0


async def test_tenants_share_nothing_pay_once_and_are_purged_alone(carpool, provider, monkeypatch):
    for name in ("a", "b"):
        monkeypatch.setenv(f"KEY_{name}", f"key-of-tenant-{name}")
    tenants = {name: {"api_key_env": f"KEY_{name}"} for name in ("a", "b")}
    prices = {"sim-embed": {"input": 1e6}, "sim-chat": {}}
    cluster, own = await carpool(tenants=tenants, prices=prices), texts(3)

    async def ask(tenant):
        headers = {"authorization": f"Bearer key-of-tenant-{tenant}"}
        before = provider.stats.inputs, sum(bool(call.prompt) for call in provider.calls)
        for url, body in ((EMBEDDINGS, {"model": "sim-embed", "input": own}), (CHAT, chat("Hi"))):
            assert (await cluster.post(url, body, headers)).status == 200
        after = provider.stats.inputs, sum(bool(call.prompt) for call in provider.calls)
        return after[0] - before[0], after[1] - before[1]

    assert [await ask(each) for each in "abab"] == [(3, 1), (3, 1), (0, 0), (0, 0)]

    async def spend():
        records = [read_audit(each.value) for each in await cluster.records(cluster.topics.audit)]
        flights = [each for one in records for each in expanded(one) if each.kind == "flight"]
        return len(flights) == 8 and sum(each.usd for each in flights)

    embedded = sum(call.prompt_tokens for call in provider.calls if call.inputs)
    assert round(await eventually(spend), 6) == embedded  # At a dollar a token.

    for args, said in (((), "Say what to purge"), (("--tenant", "c"), "Unknown tenant 'c'")):
        ran = await cluster.cli("purge", *args)
        assert ran.code == 1 and said in ran.err
    await Rig(cluster, provider).purge("--tenant", "a")
    assert [await ask(each) for each in "ab"] == [(3, 1), (0, 0)]


async def test_a_vector_is_held_once_in_the_log_and_its_replies_are_transient(carpool, provider):
    cluster = await carpool()
    rig, own, topics = Rig(cluster, provider), texts(300), cluster.topics
    for inputs in (own, own, own[:1]):
        assert await rig.embed(inputs) == vectors_for(inputs)
    assert rig.billed == 300
    blocks = [read_result(each.value) for each in await cluster.records(topics.kept)]
    assert len(blocks) < 20 and sum(len(each.tokens) for each in blocks) == 300
    assert await cluster.records(topics.results) == await cluster.replies() == []
    assert len(await cluster.records(topics.transient("default"))) < 20


async def test_a_cluster_with_no_transient_topic_still_embeds(carpool, provider):
    cluster = await carpool(gateways=0)
    await cluster.workers.pop().stop()
    async with cluster.connection.admin() as admin:
        await admin.delete_topics([transient := cluster.topics.transient("default")])

        async def is_gone():
            return transient not in await admin.list_topics()

        await eventually(is_gone)
    cluster.configure(kafka=cluster.values["kafka"] | {"create_topics": False})
    await cluster.add_worker()
    await cluster.add_gateway()
    own = texts(5)
    assert await Rig(cluster, provider).embed(own) == vectors_for(own)
    assert len(await cluster.replies()) == 5
