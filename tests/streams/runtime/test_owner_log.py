"""One worker's copy of `owners` has whatever another has written."""

import asyncio

import pytest

from carpool.client import InvalidRequest
from carpool.schemas.stored.owners import OwnerRecord, owner_key
from carpool.streams.runtime.owner_log import OwnerLog
from carpool.transport import topic_setup
from carpool.transport.outbox import Outbox
from carpool.transport.session import Session
from tests.rigs.cluster import eventually

RECORD = OwnerRecord(v=1, route="main", identity="a")


def keys(*ids):
    return [owner_key("a", id) for id in ids]


async def delete_owners(cluster):
    async with cluster.connection.admin() as admin:
        await admin.delete_topics([cluster.topics.owners])

        async def is_gone():
            return cluster.topics.owners not in await admin.list_topics()

        await eventually(is_gone)


@pytest.fixture
async def logs(carpool, tmp_path):
    """A cluster with no parts, two copies of its topic, and the outbox that they write with."""
    cluster = await carpool(workers=0, gateways=0, tenants={"a": {}, "b": {}})
    await topic_setup.prepare(cluster.settings, cluster.connection)
    async with Session() as session:
        outbox = await session.open(Outbox(cluster.connection))
        copies = [await session.open(OwnerLog(cluster.connection, outbox, tmp_path)) for _ in "ab"]
        yield cluster, *copies, outbox


async def test_a_record_is_found_at_once_by_another_worker(logs, tmp_path):
    _, writer, reader, _ = logs

    async def write_and_find(key):
        await writer.write({key: RECORD})
        return await reader.find([key])

    async def in_turn(name):
        return [
            await write_and_find(key) == {key: RECORD} for key in keys(*(name + n for n in "123"))
        ]

    assert await asyncio.gather(*map(in_turn, "abcdefgh")) == [[True] * 3] * 8
    assert await reader.find(keys("unknown")) == {}
    assert list(tmp_path.iterdir()) == []


async def test_a_record_from_a_newer_release_gives_no_right(logs):
    cluster, _, reader, outbox = logs
    (key,) = keys("new")
    outbox.send(cluster.topics.owners, 0, key, b'{"v":2,"route":"main","identity":"a"}')
    await outbox.flush()

    assert await reader.find([key]) == {}


async def test_records_are_found_at_offsets_that_held_others_before(logs):
    cluster, writer, reader, _ = logs
    await writer.write(dict.fromkeys(keys(*"abc"), RECORD))
    assert await reader.find(keys("c"))
    await delete_owners(cluster)
    await topic_setup.prepare(cluster.settings, cluster.connection)
    await writer.write(dict.fromkeys(keys(*"defg"), RECORD))

    assert list(await reader.find(keys(*"defg"))) == keys(*"defg")


async def test_without_the_topic_requests_are_served_and_only_shared_state_is_refused(
    carpool, provider
):
    cluster = await carpool(workers=0, gateways=0)
    routes = cluster.values["routes"]
    open_to_all = routes["main"] | {"models": ["sim-open"], "allow_state": True}
    cluster.configure(routes={"open": open_to_all} | routes, tenants={"default": {}, "b": {}})
    await topic_setup.prepare(cluster.settings, cluster.connection)
    await delete_owners(cluster)
    cluster.configure(kafka=cluster.values["kafka"] | {"create_topics": False})
    await cluster.add_worker()
    client, body = await cluster.client(), {"model": "sim-chat", "input": "a"}

    body["previous_response_id"] = (await client.request("/v1/responses", body)).body["id"]
    with pytest.raises(InvalidRequest, match="Add the topic owners"):
        await client.request("/v1/responses", body)
    await client.request("/v1/responses", body | {"model": "sim-open"})
    assert len(provider.calls) == 2
