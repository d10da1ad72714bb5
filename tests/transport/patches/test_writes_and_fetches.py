"""Carpool's own encoding of writes and fetches, against real Kafka and another client."""

import asyncio
import random
import time

import pytest
from aiokafka import AIOKafkaClient
from aiokafka.conn import AIOKafkaConnection, CloseReason
from aiokafka.errors import KafkaConnectionError, NotEnoughReplicasError
from confluent_kafka import Consumer, TopicPartition
from structlog.testing import capture_logs

from carpool.transport.connection import admin_api
from carpool.transport.outbox import Outbox
from carpool.transport.patches import asking, batches, producing, unpacking
from carpool.transport.patches.packing import Codec
from carpool.transport.reader import Reader
from carpool.transport.session import Session
from carpool.workflows.disk.finished import delete_before

PROSE = [b"Question %d asks for the same thing as every other one. " % n * 5 for n in range(40)]
NOISE = [random.Random(n).randbytes(6144) for n in range(40)]


@pytest.fixture
async def log(carpool):
    """A cluster with no worker, its topics made by `await log.make(...)`."""
    cluster = await carpool(workers=0, gateways=0)

    async def make(*names, partitions=1):
        async with cluster.connection.admin() as admin:
            await admin.create_topics([admin_api.NewTopic(name, partitions, 1) for name in names])

    async def write(topic, values, partition=0):
        for value in values:
            outbox.send(topic, partition, b"key", value, headers=[("name", b"value")])
        await outbox.flush()

    async with Session() as session:
        outbox = await session.open(Outbox(cluster.connection))
        cluster.make, cluster.write = make, write
        yield cluster


@pytest.fixture
def codecs(monkeypatch):
    """Those of the batches that have been fetched."""
    seen, codec_of = set(), batches.codec_of
    monkeypatch.setattr(
        unpacking.batches, "codec_of", lambda b: seen.add(codec_of(b)) or codec_of(b)
    )
    return seen


def read_by_librdkafka(address, topic, count):
    settings = {"bootstrap.servers": address, "group.id": topic, "check.crcs": True, "log_level": 0}
    consumer = Consumer(settings)
    consumer.assign([TopicPartition(topic, 0, 0)])
    found = consumer.consume(count, timeout=30)
    consumer.close()
    return [(each.key(), each.value(), each.headers()) for each in found]


@pytest.mark.parametrize(
    ("name", "values", "codec"),
    [
        ("requests", PROSE, Codec.ZSTD),
        ("results.kept", NOISE, Codec.NONE),
        ("audit", PROSE, Codec.GZIP),
        ("replies.default", PROSE, Codec.NONE),
        ("dead-letters", PROSE, Codec.NONE),
    ],
)
async def test_only_what_its_readers_can_inflate_is_compressed(
    log, kafka, codecs, name, values, codec
):
    await log.make(topic := f"{log.topics.prefix}.{name}")
    await log.write(topic, values)

    assert [record.value for record in await log.records(topic)] == values
    assert codecs == {codec}
    theirs = await asyncio.to_thread(read_by_librdkafka, kafka, topic, len(values))
    assert theirs == [(b"key", value, [("name", b"value")]) for value in values]


async def test_a_broker_with_old_versions_and_no_zstd_gets_plain_batches(log, codecs, monkeypatch):
    monkeypatch.setattr(asking, "highest_version", lambda _, api: {0: 3, 1: 6}[api])
    await log.make(topic := log.topics.requests, partitions=2)
    await asyncio.gather(log.write(topic, PROSE, 0), log.write(topic, PROSE, 1))
    await log.write(topic, PROSE, 1)

    records = await log.records(topic)
    assert [each.value for each in records if each.partition == 0] == PROSE
    assert [each.value for each in records if each.partition == 1] == 2 * PROSE
    assert codecs == {Codec.NONE}


async def test_a_busy_partition_does_not_starve_one_whose_batch_is_large(log):
    await log.make(topic := log.topics.dead_letters, partitions=2)
    for value in NOISE:
        await log.write(topic, [value], 0)
    await log.write(topic, NOISE, 1)

    async with Reader(log.connection, max_bytes=10_000) as reader:
        runs = reader.scan(topic, {0: 0, 1: 0}, {0: len(NOISE), 1: len(NOISE)})
        order = [run[0].partition async for run in runs]
    assert order.count(1) == 1
    assert order.index(1) < 3


async def test_a_follower_goes_on_from_what_retention_has_left(log):
    await log.make(topic := log.topics.requests)
    await log.write(topic, PROSE)
    await delete_before(log.connection, {(topic, 0): 30})

    async with Reader(log.connection, following=True) as reader:
        _, run = await anext(reader.follow({(topic, 0): 5}))
    assert [record.value for record in run] == PROSE[30:]


async def test_a_busy_outbox_gathers_records_and_compresses_streams(log, codecs):
    await log.make(topic := log.topics.replies("default"))
    async with Session() as session:
        outbox = await session.open(Outbox(log.connection))
        first_round, began = outbox.next_round, time.monotonic()
        for _ in range(200):
            outbox.send_shared(topic, 0, b"", b"", PROSE, (), bulky=False, stream="s")
            await asyncio.sleep(0.001)
        while outbox.size:
            await asyncio.sleep(0.01)
        assert outbox.next_round - first_round <= 2 + (time.monotonic() - began) / 0.002
    assert [record.value for record in await log.records(topic)] == 200 * PROSE
    assert Codec.GZIP in codecs


async def test_tiny_records_come_a_few_thousand_at_a_time(log):
    await log.make(topic := log.topics.requests)
    await log.write(topic, values := [b"%d" % number for number in range(12_000)])

    async with Reader(log.connection) as reader:
        runs = [run async for run in reader.scan(topic, {0: 0}, {0: len(values)})]
    assert [record.value for run in runs for record in run] == values
    assert max(map(len, runs)) <= 5000


async def test_a_damaged_batch_is_fetched_again_and_holds_up_no_other_partition(log, monkeypatch):
    await log.make(topic := log.topics.dead_letters, partitions=2)
    await log.write(topic, [b"frail"], 0)
    await log.write(topic, [b"sound"], 1)
    ask = asking.ask

    async def damaging(*args, **options):
        return (await ask(*args, **options)).replace(b"frail", b"frayl")

    async with Reader(log.connection, following=True) as reader, asyncio.timeout(20):
        with monkeypatch.context() as patch:
            patch.setattr(asking, "ask", damaging)
            runs = reader.follow({(topic, 0): 0, (topic, 1): 0})
            assert [record.value for record in (await anext(runs))[1]] == [b"sound"]
        assert [record.value for record in (await anext(runs))[1]] == [b"frail"]


async def test_a_seek_during_a_handshake_is_not_taken_for_a_loss(log, monkeypatch):
    """Or each relocation would cause the next, while one broker is slower than another."""
    await log.make(topic := log.topics.requests)
    await log.write(topic, PROSE)
    greeting, relocations = asyncio.Event(), []
    look_up = AIOKafkaConnection._do_version_lookup

    async def slowly(connection):
        greeting.set()
        await asyncio.sleep(0.2)
        await look_up(connection)

    async def relocate():
        relocations.append(topic)
        return {(topic, 0): 0}

    async with Reader(log.connection, following=True) as reader:
        await reader.ends(topic, [0])
        for connection in reader._consumer._client._conns.values():
            connection.close(CloseReason.IDLE_DROP)
        monkeypatch.setattr(AIOKafkaConnection, "_do_version_lookup", slowly)
        first = asyncio.ensure_future(anext(reader.follow({(topic, 0): 0})))
        await greeting.wait()
        first.cancel()
        _, run = await anext(reader.follow({(topic, 0): 0}, relocate=relocate))
    assert ([record.value for record in run], relocations) == (PROSE, [])


async def test_a_write_that_got_no_answer_waits_for_the_leaders_and_is_kept_once(log, monkeypatch):
    await log.make(topic := log.topics.requests)
    await log.write(topic, [b"first"])
    steps, ask, update = [], asking.ask, AIOKafkaClient._metadata_update

    async def losing_one_answer(*args, **options):
        answer = await ask(*args, **options)
        steps.append("write")
        if len(steps) == 1:
            raise KafkaConnectionError
        return answer

    async def slowly(*args):
        await asyncio.sleep(1)
        steps.append("leaders")
        return await update(*args)

    with monkeypatch.context() as patch:
        patch.setattr(asking, "ask", losing_one_answer)
        patch.setattr(AIOKafkaClient, "_metadata_update", slowly)
        await log.write(topic, [b"second"])
    await log.write(topic, [b"third"])

    assert steps == ["write", "leaders", "write"]
    assert [record.value for record in await log.records(topic)] == [b"first", b"second", b"third"]


async def test_a_refusal_that_is_retried_is_logged_but_not_each_time(log, monkeypatch):
    await log.make(topic := log.topics.requests)
    codes, outcomes = [NotEnoughReplicasError.errno] * 5, producing._outcomes

    def refusing(*args):
        return [(at, codes.pop() if codes else code, end) for at, code, end in outcomes(*args)]

    monkeypatch.setattr(producing, "_outcomes", refusing)
    with capture_logs() as logs:
        await log.write(topic, [b"once"])
    assert 1 <= [each.get("error") for each in logs].count("NotEnoughReplicasError") <= 2
    assert [record.value for record in await log.records(topic)] == [b"once"]
