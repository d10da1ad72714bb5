"""Pipelines on real Kafka, from the source topic to the output topic."""

import asyncio
import json
import random

import pytest

from carpool.transport.pipeline_topics import committed_offsets
from carpool.workflows.simulator import answer_for
from carpool.workflows.simulator.openai_dialect import openai_error
from tests.rigs.cluster import chat, eventually
from tests.rigs.pipelines import EMBEDDING, Piped, Versions, is_vector_of

LABELS = {"body": chat("{{ payload.text }}")}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


async def pipeline(cluster, name="docs", **settings):
    return await Piped(cluster, name).configure(**settings).create()


async def reload(cluster):
    await cluster.workers[0].parts.worker.reconfigure(cluster.settings)


async def test_each_kind_of_source_is_enriched_as_configured(carpool, provider):
    cluster = await carpool(workers=0, gateways=0)
    docs = await pipeline(cluster, **EMBEDDING)
    rows = await pipeline(cluster, "rows", format="debezium", **LABELS)
    lines = await pipeline(cluster, "lines", format="text", burst="each", **LABELS)
    strict = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": SCHEMA}}
    shaped = await pipeline(cluster, "shaped", body=chat("{{ key }}", response_format=strict))
    late = await pipeline(cluster, "late", start="end", **LABELS)
    headers = [("trace", b"\xff"), ("trace", None)]
    docs.send("a", b'{"text": "hello", "price": 0.12345678901234567890}', headers)
    docs.send("gone", None)
    docs.send("big", {"text": "large", "padding": "x" * 800_000, "quotes": '"' * 60_000})
    change = {"op": "u", "before": None, "after": {"id": 1, "text": "a row"}}
    rows.send("1", {"schema": {}, "payload": change})
    rows.send("1", {"op": "d", "before": {"id": 1}, "after": None})
    rows.send("2", change)
    for n in range(20):
        lines.send("log", b"line %d" % n)
    shaped.send("k", {})
    late.send("old", {"text": "before the pipeline"})
    await asyncio.gather(*(each.flush() for each in (docs, rows, lines, shaped, late)))
    await cluster.add_worker()
    late.send("new", {"text": "after"})

    records = {each.key: each for each in await docs.output(lambda found: len(found) == 3)}
    assert list(records[b"a"].headers) == headers
    assert b'"price":0.12345678901234567890,' in records[b"a"].value
    assert is_vector_of("hello", json.loads(records[b"a"].value)["embedding"])
    assert is_vector_of("large", json.loads(records[b"big"].value)["embedding"])
    assert records[b"gone"].value is None
    row = {"id": 1, "text": "a row", "result": answer_for("a row")}
    assert sorted(await rows.values(2), key=bool) == [None, row]
    texts = [f"line {n}" for n in range(20)]
    assert await lines.values(20) == [{"text": t, "result": answer_for(t)} for t in texts]
    assert isinstance((await shaped.values(1))[0]["result"]["n"], int)
    assert await late.values(1) == [{"text": "after", "result": answer_for("after")}]
    assert await cluster.records(cluster.topics.dead_letters) == []
    async with cluster.connection.admin() as admin:
        offsets = await committed_offsets(
            admin, cluster.topics.pipeline_group("lines"), lines.source
        )
    assert sum(offsets.values()) == 20


async def test_bad_records_are_dead_lettered_and_redriven_once_the_settings_are_mended(carpool):
    cluster = await carpool(gateways=0)
    docs = await Piped(cluster, "docs", partitions=1).configure(**LABELS).create()
    await reload(cluster)
    docs.send("avro", b"\0\0\0\0\x07\x02a")
    docs.send("plain", b"not JSON")
    docs.send("stale", b"not JSON either")
    docs.send("stale", {"text": "newer"})
    await docs.values(1)
    letters = await cluster.events(cluster.topics.dead_letters, at_least=3)
    avro, plain, _ = sorted(each["reason"]["message"] for each in letters)
    assert avro.startswith(f"Topic {docs.source}, partition 0, offset 0: ") and "Avro" in avro
    assert "offset 1" in plain and 'format = "text"' in plain

    docs.configure(format="text", **LABELS)
    await reload(cluster)
    ran = await cluster.cli("dlq", "redrive", "--all")
    assert ran.code == 0, ran.err
    assert "Avro" in (await cluster.events(cluster.topics.dead_letters, 4))[3]["reason"]["message"]
    docs.send("stale", b"last")
    assert sorted(each["text"] for each in await docs.values(3)) == ["last", "newer", "not JSON"]


async def test_a_pipeline_waits_for_its_source_and_follows_it_when_it_is_made_again(carpool):
    cluster = await carpool(gateways=0)
    docs = Piped(cluster, "docs", partitions=1).configure(**LABELS, burst="each")
    await reload(cluster)
    await docs.create()
    for text in "abc":
        docs.send("k", {"text": text})
    docs.send("huge", {"text": "d", "padding": "x" * 949_950})
    await docs.values(3)
    (letter,) = await cluster.events(cluster.topics.dead_letters, at_least=1)
    assert "over 950,000 bytes" in letter["reason"]["message"]

    async with cluster.connection.admin() as admin:
        await admin.delete_topics([docs.source])
    docs.partitions = 2
    await docs.create()
    docs.send("k", {"text": "again"})
    assert [each["text"] for each in await docs.values(4)] == [*"abc", "again"]


async def test_a_new_pipeline_waits_until_every_worker_has_it(carpool):
    cluster = await carpool(workers=2, gateways=0)
    docs = await pipeline(cluster, **EMBEDDING)
    for n in range(30):
        docs.send(f"k{n}", {"text": "a"})
    await docs.flush()
    await reload(cluster)
    first, second = (each.parts.worker for each in cluster.workers)

    report = await eventually(lambda: (own := first.pipelines.reports()["docs"]).unread and own)
    assert "Some workers" in report.problem
    await second.reconfigure(cluster.settings)
    assert len(await docs.values(30)) == 30
    assert await cluster.records(cluster.topics.dead_letters) == []


async def test_a_backlog_stays_in_the_source_and_shows_as_lag(carpool, provider):
    held = asyncio.Event()

    async def hold_embeddings(call, request):
        if call.inputs:
            await held.wait()

    provider.hook = hold_embeddings
    cluster = await carpool(worker={"memory_mb": 128})
    docs = await pipeline(cluster, **EMBEDDING)
    Piped(cluster, "lost").configure(**LABELS)
    for n in range(5000):
        docs.send(f"k{n}", {"text": f"text {n}", "padding": "x" * 5000})
    await docs.flush()
    await reload(cluster)

    async def is_waiting():
        (report,) = await cluster.reports()
        return any(report.backlog.values()) and report.pipelines["docs"].unread

    await eventually(is_waiting)
    assert (await cluster.post("/v1/chat/completions", chat("other traffic"))).status == 200
    doctor = (await cluster.cli("doctor", "--json")).out
    assert f"records are unread in {docs.source}" in doctor and "lost-in does not exist" in doctor
    own, lost = (await cluster.get("/dashboard/state")).json["pipelines"]
    assert own["unread"] > 2500 and own["unread"] + own["unfinished"] == 5000
    assert "does not exist" in lost["problem"]
    async with cluster.http.get(f"{cluster.workers[0].url}/metrics") as response:
        metrics = await response.text()
    assert f'carpool_pipeline_lag{{pipeline="docs",stage="unread"}} {own["unread"]}' in metrics
    assert 'carpool_pipeline_blocked{pipeline="lost"} 1' in metrics
    held.set()


@pytest.mark.long
@pytest.mark.parametrize("cause", ["key", "model"])
async def test_a_backlog_stays_in_the_source_while_every_call_is_refused(carpool, provider, cause):
    async def refuse(call, request):
        return openai_error(401 if cause == "key" else 404, "No")

    provider.hook = refuse
    cluster = await carpool(gateways=0)
    docs = await pipeline(cluster, quiet_ms=0, **EMBEDDING)
    await reload(cluster)
    reports = cluster.workers[0].parts.worker.pipelines.reports
    for n in range(100):
        docs.send(f"k{n}", {"text": f"text {n}"})
    await eventually(lambda: reports()["docs"].refused == 100)
    for n in range(100, 600):
        docs.send(f"k{n}", {"text": f"text {n}"})
    await docs.flush()

    report = await eventually(lambda: (own := reports()["docs"]).unread == 500 and own)
    assert report.unfinished == 100 and "The route" in report.problem
    provider.hook = None
    await docs.output(lambda records: len({each.key for each in records}) == 600)
    assert await cluster.records(cluster.topics.dead_letters) == []
    assert not reports()["docs"].problem


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize("burst", ["latest", "each"])
async def test_each_key_ends_right_through_a_kill_and_an_added_worker(carpool, provider, burst):
    chance, versions = random.Random(1), Versions()

    async def dawdle(call, request):
        await asyncio.sleep(chance.random() ** 2)

    provider.hook = dawdle
    options = {"processes": True, "kafka_settings": {"session_timeout_s": 3}}
    cluster = await carpool(workers=0, gateways=0, **options)
    docs = await pipeline(cluster, burst=burst, **EMBEDDING)
    first, _ = await asyncio.gather(cluster.add_worker(), cluster.add_worker())
    await cluster.balanced(2)
    for version in range(6):
        for key in chance.sample(range(300), 300):
            text = None if chance.random() < 0.15 else f"text {key} {version}"
            docs.send(*versions.next(f"k{key}", text))
            await asyncio.sleep(chance.random() / 150)
        if version == 1:
            await first.kill()
            added = asyncio.create_task(cluster.add_worker())
        elif version == 3:
            await added

    records = await docs.output(lambda records: not versions.behind(records), timeout_s=120)
    assert versions.wrong(records) == versions.out_of_order(records) == []
    if burst == "each":
        assert all(set(each) == set(range(6)) for each in versions.numbers(records).values())
    assert await cluster.records(cluster.topics.dead_letters) == []
