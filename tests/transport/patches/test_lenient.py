"""Carpool's consumers are patched with no help from a command, and a program's own are not."""

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy as Builder

from carpool.transport.connection import admin_api


async def test_only_carpools_own_consumers_read_leniently(carpool, kafka):
    class NotUtf8(str):
        def encode(self, *_):
            return b"\xff"

    cluster = await carpool(workers=0, gateways=0)
    topic = cluster.topics.requests
    async with cluster.connection.admin() as admin:
        await admin.create_topics([admin_api.NewTopic(topic, 1, 1)])
    async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
        batch = producer.create_batch()
        batch._builder = Builder(2, 0, 0, -1, -1, 0, 100_000)
        batch.append(timestamp=None, key=None, value=b"odd", headers=[(NotUtf8(), b"")])
        await (await producer.send_batch(batch, topic, partition=0))

    assert [record.value for record in await cluster.records(topic)] == [b"odd"]
    async with AIOKafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest") as theirs:
        theirs.assign([TopicPartition(topic, 0)])
        with pytest.raises(UnicodeDecodeError):
            await theirs.getone()
