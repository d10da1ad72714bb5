"""Vectors on disk: reuse, the cap, and purging."""

import asyncio
import hashlib
import shutil
from itertools import pairwise

import pytest

from carpool.schemas.stored.answer import Answer, write_answer
from carpool.schemas.stored.audit import read_audit
from carpool.schemas.stored.control import Purge
from carpool.streams.core.state.store import IndexLost
from carpool.streams.runtime.index import SqliteIndex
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
        flights = [each for each in records if each.kind == "flight"]
        return len(flights) == 8 and sum(each.usd for each in flights)

    embedded = sum(call.prompt_tokens for call in provider.calls if call.inputs)
    assert round(await eventually(spend), 6) == embedded  # At a dollar a token.

    for args, said in (((), "Say what to purge"), (("--tenant", "c"), "Unknown tenant 'c'")):
        ran = await cluster.cli("purge", *args)
        assert ran.code == 1 and said in ran.err
    await Rig(cluster, provider).purge("--tenant", "a")
    assert [await ask(each) for each in "ab"] == [(3, 1), (0, 0)]


async def test_by_default_vectors_last_only_as_long_as_the_short_cache(carpool, provider):
    cluster = await carpool(sharing={"cache_ttl_s": 0.01})
    rig, own = Rig(cluster, provider), texts(3)
    await rig.embed(own)
    await asyncio.sleep(0.02)
    await rig.embed(own)
    assert rig.billed == 6
    assert await cluster.records(cluster.topics.kept) == []


def scan(index, count, width):
    """A night's ingestion. Gives the share that hit."""
    hits = 0
    for number in range(count):
        key = hashlib.sha256(b"%d" % number).hexdigest()
        if index.get(key):
            hits += 1
        else:
            answer = Answer(v=1, form="vector", body=bytes(4 * width), key=key, at=1e10, until=2e10)
            index.put(answer, write_answer(answer))
        if not number % 100:
            index.write()
    index.write()
    return hits / count


def test_a_scan_slightly_over_the_cap_mostly_hits(tmp_path):
    count = 4000
    for width in (64, 384, 1536):
        roomy = SqliteIndex(tmp_path / f"roomy-{width}", "test", 2**40)
        scan(roomy, count, width)
        cap = int(roomy.size() / 1.1)
        roomy.close()

        index = SqliteIndex(folder := tmp_path / str(width), "test", cap)
        promised = Answer(v=1, form="json", body=b"{}", key="ff" * 32, at=1e10, pinned=True)
        index.put(promised, write_answer(promised))
        nights = [scan(index, count, width) for _ in range(4)]
        assert sum(nights[1:]) / 3 > 0.6, (width, nights)
        assert index.size() <= cap
        assert index.get(promised.key) == promised
        index.close()
        assert (folder / "0.sqlite").stat().st_size < 1.1 * cap


def test_an_index_that_is_damaged_or_of_other_topics_is_thrown_away(tmp_path):
    def hits(source):
        index = SqliteIndex(tmp_path, source, 2**30)
        share = scan(index, 10, 8)
        index.close()
        return share

    assert [hits("one"), hits("one"), hits("two")] == [0, 1, 0]
    (tmp_path / "0.sqlite").write_bytes(b"damaged" * 1000)
    assert [hits("two"), hits("two")] == [0, 1]


def test_a_purge_holds_at_once_and_frees_its_space_in_small_steps(tmp_path):
    index = SqliteIndex(tmp_path, "test", 2**40)
    scan(index, 3000, 3072)
    sizes = [index.size()]
    index.purge(Purge(at=2e10))
    assert index.get(hashlib.sha256(b"2999").hexdigest()) is None
    sizes += [index.size() for _ in index.sweep()]
    index.close()

    assert sizes[0] > 30 * 2**20 > 100 * sizes[-1]
    assert max(before - after for before, after in pairwise(sizes)) < 3 * 2**20


def test_damage_that_sqlite_cannot_see_is_never_served(tmp_path):
    index = SqliteIndex(tmp_path, "test", 2**40)
    answer = Answer(v=1, form="vector", body=b"\x3f" * 40_000, key="ab" * 32, at=1e10)
    index.put(answer, write_answer(answer))
    index.close()
    file = tmp_path / "0.sqlite"
    file.write_bytes(file.read_bytes().replace(b"\x3f" * 1000, bytes(1000), 1))

    index = SqliteIndex(tmp_path, "test", 2**40)
    with pytest.raises(IndexLost):
        index.get(answer.key)
    assert index.get(answer.key) is None
    index.close()
