"""A header's name need not be UTF-8 for Kafka to take its record."""

import json

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy as Builder

from tests.rigs.cluster import CHAT, chat


class Latin1(str):
    def encode(self, *_):
        return super().encode("latin-1")


@pytest.mark.parametrize("codec", [0, 1], ids=["plain", "gzip"])
async def test_it_is_served_and_so_are_its_neighbours(carpool, kafka, codec):
    cluster = await carpool(workers=1, gateways=0, kafka_settings={"partitions": 1})
    await cluster.workers.pop().stop()  # So that all come in one fetch.
    names = [["a", "b"], ["c", "caf\xe9", "d"], ["e"]]
    async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
        for group in names:
            batch = producer.create_batch()
            batch._builder = Builder(2, codec, 0, -1, -1, 0, 100_000)
            for name in group:
                event = json.dumps({"id": name, "caller": "c", "url": CHAT, "body": chat(name)})
                headers = [(Latin1(name), b"")]
                batch.append(timestamp=None, key=None, value=event.encode(), headers=headers)
            await (await producer.send_batch(batch, cluster.topics.requests, partition=0))

    sent = [name for group in names for name in group]
    read = await cluster.records(cluster.topics.requests)
    assert [json.loads(record.value)["id"] for record in read] == sent
    await cluster.add_worker()
    replies = await cluster.replies(len(sent))
    assert {each["id"]: each["status"] for each in replies} == dict.fromkeys(sent, "ok")
