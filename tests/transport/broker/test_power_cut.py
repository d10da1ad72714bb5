"""Everything is killed, and the topics lose what the broker need not have synced yet."""

import asyncio
import os
import time

import pytest

from carpool.schemas.settings.fields import DAY_S
from carpool.schemas.settings.kafka import Kafka
from carpool.transport import durable
from carpool.transport.broker import Broker
from carpool.transport.connection import Connection, admin_api
from carpool.transport.outbox import Outbox
from carpool.transport.reader import Reader
from carpool.workflows.simulator import answer_for
from tests.transport.broker.rig import cut_back, sizes, up, write_settings


async def test_no_accepted_job_or_webhook_is_lost(home, provider, receiver, gate):
    write_settings(home, provider, receiver)
    topics = home / "data" / "kafka" / "topics"
    prompts = [f"slow {n}" for n in range(20)] + ["slow " + "large " * 400_000]
    texts = [f"slow-hook-{n}" for n in range(20)]
    async with up() as carpool:
        before = sizes(topics)
        jobs = [await carpool.submit(prompt) for prompt in prompts]
        for text in texts:
            await carpool.deliver(text)
        await carpool.kill()
    cut_back(topics, before)
    gate.open()

    async with up() as carpool:
        for job, prompt in zip(jobs, prompts, strict=True):
            assert await carpool.has_answered(job, prompt)
        assert {each.said for each in await receiver.has(20)} == set(map(answer_for, texts))


async def notes(connection):
    async with Reader(connection) as reader:
        ends = await reader.ends("notes", [0])
        records = [each async for run in reader.scan("notes", {0: 0}, ends) for each in run]
    return [(each.key, each.value, each.timestamp, list(each.headers)) for each in records]


async def write_notes(connection):
    async with connection.admin() as admin:
        await admin.create_topics([admin_api.NewTopic("notes", 1, 1)])
    await (outbox := Outbox(connection)).start()
    await (writes := durable.DurableWrites(connection, outbox)).start()
    for value in (b"kept", os.urandom(3_000_000), None, b"last"):
        writes.send("notes", 0, b"key", value, headers=[("own", b"header")])
        await outbox.flush()
    await outbox.close()


@pytest.mark.long
async def test_days_later_only_what_was_lost_is_written_again_as_it_was(tmp_path, monkeypatch):
    # The clock is set back for the writes, so this first run must not apply retention to them.
    broker = Broker(tmp_path, properties={"log.initial.task.delay.ms": "600000"}, brief=True)
    await asyncio.to_thread(broker.start)
    try:
        connection, now = Connection(Kafka(bootstrap_servers=broker.address)), time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() - 3 * DAY_S)
            await write_notes(connection)
        written = await notes(connection)
        broker.stop(grace_s=0)
        (segment,) = (tmp_path / "topics" / "notes-0").glob("*.log")
        os.truncate(segment, segment.stat().st_size // 2)  # Between the large value's pieces.
        for copies in (tmp_path / "topics").glob("*.redo-0/*.log"):
            with copies.open("ab") as file:
                file.write(bytes(4096))  # The file had grown, but its new page was not written.

        await asyncio.to_thread((broker := Broker(tmp_path, brief=True)).start)
        assert len(written) == 4
        assert await notes(connection) == written
    finally:
        broker.stop(grace_s=0)


@pytest.mark.long
async def test_a_new_producer_is_not_taken_for_an_old_one_after_the_metadata_is_cut(tmp_path):
    async def write(value):
        await (outbox := Outbox(connection)).start()
        outbox.send("notes", 0, None, value)
        await outbox.close(timeout_s=60)

    with Broker(tmp_path, brief=True) as broker:
        connection = Connection(Kafka(bootstrap_servers=broker.address))
        async with connection.admin() as admin:
            await admin.create_topics([admin_api.NewTopic("notes", 1, 1)])
        await write(b"before")
        broker.stop(grace_s=0)
        # Its last record says which producer ids have been given out.
        (segment,) = (tmp_path / "topics" / "__cluster_metadata-0").glob("*.log")
        os.truncate(segment, segment.stat().st_size - 10)

        await asyncio.to_thread(broker.start)
        await write(b"after")
        assert [value for _, value, _, _ in await notes(connection)] == [b"before", b"after"]
        broker.stop(grace_s=0)


@pytest.mark.long
@pytest.mark.parametrize("killed", [False, True])
async def test_it_starts_when_kafkas_own_logs_have_lost_their_tails(home, provider, killed):
    write_settings(home, provider)
    async with up() as carpool:
        job = await carpool.submit("before")
        assert await carpool.has_answered(job, "before")
        await (carpool.kill() if killed else carpool.command.interrupt())
    for segment, size in sizes(home / "data" / "kafka" / "topics").items():
        if segment.parent.name.startswith(("__", "carpool.requests")):
            os.truncate(segment, max(0, size - 100))

    async with up() as carpool:
        assert await carpool.has_answered(job, "before")
        assert await carpool.has_answered(await carpool.submit("after"), "after")
