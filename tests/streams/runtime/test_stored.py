"""A worker that starts on topics which are not as the last one left them."""

import msgspec
import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.transport.connection import admin_api, close, topic_partition
from carpool.transport.outbox import Outbox
from carpool.transport.reader import Reader
from tests.rigs.cluster import eventually
from tests.rigs.scenes import all_committed, answers, event, finals


@pytest.fixture
async def stopped(carpool, gate):
    """A cluster with no worker, whose table has had a row."""
    cluster = await carpool(gateways=0, kafka_settings={"partitions": 1})
    await cluster.produce(event("before", "slow"))
    await all_committed(cluster)
    gate.open()
    await finals(cluster, 1)
    await cluster.workers.pop().stop()
    return cluster


async def serves(cluster):
    await cluster.add_worker()
    await cluster.produce(event("after", "after"))
    return answers((await finals(cluster, 2))["after"], "after")


async def test_a_journal_that_retention_has_emptied(stopped):
    journal = stopped.topics.journal
    async with stopped.connection.admin() as admin, Reader(stopped.connection) as reader:
        end = (await reader.ends(journal, [0]))[0]
        await admin.delete_records({topic_partition(journal, 0): admin_api.RecordsToDelete(end)})
    assert end > 0
    assert await serves(stopped)


async def test_an_offset_beyond_the_end_of_requests_skips_nothing_new(stopped):
    consumer = await stopped.connection.consumer(group_id=stopped.topics.group)
    consumer.assign([place := topic_partition(stopped.topics.requests, 0)])
    await consumer.commit({place: 1000})
    await close(consumer)
    assert await serves(stopped)


@pytest.mark.parametrize("topic", ["journal", "results", "kept"])
async def test_a_newer_format_stops_the_worker_and_is_left_alone(stopped, topic):
    topic, value = getattr(stopped.topics, topic), msgspec.msgpack.encode({"v": 2})
    await (outbox := Outbox(stopped.connection)).start()
    outbox.send(topic, 0, b"0/newer", value)
    await outbox.close()

    with pytest.raises(SetupError, match="newer Carpool"):
        await eventually((await stopped.add_worker()).parts.check)

    assert (await stopped.records(topic))[-1].value == value
