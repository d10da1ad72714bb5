"""Requests from other clients' producers, with compression and transactions."""

import asyncio
import json
import sys

import pytest
from confluent_kafka import Producer

from tests.rigs.cluster import eventually
from tests.rigs.scenes import answers, event, finals

CODECS = ["gzip", "snappy", "lz4", "zstd"]


async def librdkafka(address, topic):
    def produce():
        for codec in CODECS:
            config = {"bootstrap.servers": address, "compression.type": codec, "log_level": 0}
            producer = Producer(config | {"transactional.id": topic, "retry.backoff.ms": 10})
            producer.list_topics(topic)
            producer.init_transactions()
            for name in ("aborted", "kept"):
                producer.begin_transaction()
                prompt = f"{name} {codec}"
                # The padding makes compression worth it, or the producer would skip it.
                value = json.dumps(event(prompt, prompt)) + " " * 5000
                producer.produce(topic, value, headers={"empty": None})
                producer.flush()
                (producer.commit_transaction if name == "kept" else producer.abort_transaction)()

    await asyncio.to_thread(produce)


async def java(address, topic):
    module = "tests.transport.clusters.java_producer"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", module, address, topic, *CODECS
    )
    assert await process.wait() == 0


@pytest.mark.parametrize("produce", [librdkafka, pytest.param(java, marks=pytest.mark.long)])
async def test_committed_requests_are_served_and_aborted_ones_never(
    carpool, provider, kafka, produce
):
    cluster = await carpool(gateways=0, kafka_settings={"partitions": 1})

    await produce(kafka, cluster.topics.requests)

    kept = [f"kept {codec}" for codec in CODECS]
    replies = await finals(cluster, len(kept))
    assert all(answers(replies[prompt], prompt) for prompt in kept)
    assert sorted(call.prompt for call in provider.calls) == sorted(kept)
    await eventually(lambda: cluster.workers[0].parts.worker.intake.lag() == 0)
