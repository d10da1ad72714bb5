"""A compressed batch may inflate to far more than a worker's memory."""

import asyncio
import json
import struct
import zlib

import cramjam
import pytest
import zstandard
from aiokafka import AIOKafkaProducer, codec
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy as Builder
from aiokafka.record.util import calc_crc32c, encode_varint

from carpool.transport.reader import Reader
from tests.rigs.cluster import CHAT, chat
from tests.rigs.memory import linux_only, peak_mb

MIB = 2**20
CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
FILLER = b"x" * MIB


def varint(number):
    encode_varint(number, (encoded := bytearray()).append)
    return bytes(encoded)


def event(name, mib=0):
    """Its bytes in pieces, so that the test never holds them all."""
    text = json.dumps({"id": name, "caller": "c", "url": CHAT, "body": chat(name, padding="@")})
    start, end = text.encode().split(b"@")
    return [start, *[FILLER] * mib, end]


def compress(name, pieces):
    if name == "snappy":
        head = codec.snappy_encode(b"")
        return head + b"".join(codec.snappy_encode(each)[len(head) :] for each in pieces)
    if name == "lz4":
        packer = cramjam.lz4.Compressor(level=1, content_checksum=False, block_linked=False)
        for each in pieces:
            packer.compress(each)
        return bytes(packer.finish())
    packer = (
        zlib.compressobj(wbits=31) if name == "gzip" else zstandard.ZstdCompressor().compressobj()
    )
    return b"".join(map(packer.compress, pieces)) + packer.flush()


async def send(cluster, name, values, partition=0):
    """One batch, built by hand because a producer would hold it whole before compressing it."""
    pieces = []
    for index, value in enumerate(values):
        size = sum(map(len, value))
        head = b"\0" + varint(0) + varint(index) + varint(-1) + varint(size)
        pieces += [varint(len(head) + size + 1) + head, *value, varint(0)]
    packed = await asyncio.to_thread(compress, name, pieces)

    class Prebuilt(Builder):
        def build(self):
            batch = super().build()[:61] + packed
            struct.pack_into(">i", batch, 8, len(batch) - 12)
            struct.pack_into(">hi", batch, 21, CODECS[name], len(values) - 1)
            struct.pack_into(">i", batch, 57, len(values))
            struct.pack_into(">I", batch, 17, calc_crc32c(bytes(batch[21:])))
            return batch

    async with AIOKafkaProducer(bootstrap_servers=cluster.connection.address) as producer:
        batch = producer.create_batch()
        batch._builder = Prebuilt(2, 0, 0, -1, -1, 0, MIB)
        batch.append(timestamp=None, key=None, value=b"")
        await (await producer.send_batch(batch, cluster.topics.requests, partition=partition))


async def allow_large_batches(cluster):
    """Snappy cannot pack enough into Kafka's default of 1 MiB."""
    limit = {"max.message.bytes": str(8 * MIB)}
    async with cluster.connection.admin() as admin:
        await admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, cluster.topics.requests, limit)]
        )


@linux_only
async def test_huge_records_are_refused_and_their_neighbours_served(carpool):
    cluster = await carpool(gateways=0, processes=True)
    await allow_large_batches(cluster)
    await cluster.workers.pop().stop()  # So that the next one meets them all as it starts.
    sizes = {"zstd": 900, "gzip": 200, "lz4": 200, "snappy": 60}
    for partition, (name, mib) in enumerate(sizes.items()):
        values = [event(f"before {name}"), event(name, mib), event(f"after {name}")]
        await send(cluster, name, values, partition)
    await send(cluster, "zstd", [[FILLER] * 100])
    worker = await cluster.add_worker()

    replies = {each["id"]: each for each in await cluster.replies(3 * len(sizes))}
    letters = await cluster.events(cluster.topics.dead_letters, len(sizes) + 1)
    replies |= {each["id"]: each for each in await cluster.replies(3 * len(sizes) + 1)}
    assert peak_mb(worker) < 256
    for name in sizes:
        assert replies[name]["error"]["code"] == "too_large"
        assert replies[f"before {name}"]["status"] == replies[f"after {name}"]["status"] == "ok"
    assert {each["reason"]["code"] for each in letters} == {"too_large"}


@pytest.mark.parametrize("name", CODECS)
async def test_an_honest_batch_is_read_whole_from_any_offset(carpool, name):
    cluster = await carpool(gateways=0)
    await cluster.workers.pop().stop()
    values = [b"%d " % n + b"x" * 2000 for n in range(5000)]
    await send(cluster, name, [[value] for value in values])

    async with Reader(cluster.connection) as reader:
        for start in (0, 3777):
            runs = reader.scan(cluster.topics.requests, {0: start}, {0: len(values)})
            read = [(each.offset, each.value) async for run in runs for each in run]
            assert (read == list(enumerate(values))[start:]) is True


async def test_many_large_records_come_a_few_at_a_time_while_others_go_on(carpool):
    cluster = await carpool(gateways=0)
    await cluster.workers.pop().stop()
    await send(cluster, "zstd", [[FILLER]] * 200)
    await send(cluster, "zstd", [[FILLER] * 300, [b"after"]], partition=1)
    await send(cluster, "zstd", [[b"small"]], partition=2)

    async with Reader(cluster.connection) as reader:
        runs = reader.scan(cluster.topics.requests, {0: 0, 1: 0, 2: 0}, {0: 200, 1: 2, 2: 1})
        seen = [(run[0].partition, len(run)) async for run in runs]
    order = [partition for partition, _ in seen]
    assert sum(count for _, count in seen) == 203
    assert max(count for _, count in seen) < 10
    assert order.index(2) < order.index(1)
