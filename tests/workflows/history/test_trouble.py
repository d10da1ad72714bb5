"""Crashes, expired topics, a live follower, a stopped broker, and mistakes on the command line."""

import json
import signal
import tracemalloc

import aiohttp
import pytest
from aiokafka.admin import RecordsToDelete

from carpool.client.history import Deduplicator
from carpool.schemas.settings.models import Settings
from carpool.schemas.stored.audit import AuditRecord, Outcome
from carpool.transport.connection import topic_partition
from carpool.transport.outbox import Outbox
from carpool.workflows.history.filters import read_filter
from carpool.workflows.running.parts import serving
from tests.rigs.cluster import CHAT, chat, eventually
from tests.rigs.commands import home as home
from tests.rigs.commands import invoke, running
from tests.rigs.commands import run as command
from tests.workflows.history.mixed import lines


async def test_repeats_after_a_crash_count_once_and_lost_records_are_gaps(carpool, provider):
    cluster = await carpool(gateways=0)
    topics, places = cluster.topics, range(cluster.settings.kafka.partitions)
    events = [
        {"v": 1, "id": f"r{n}", "caller": "test", "url": CHAT, "body": chat(f"prompt {n % 3}")}
        for n in range(12)
    ]
    await cluster.produce(*events, b"not JSON", b"not JSON")
    await cluster.replies(12)
    await cluster.workers.pop().stop()

    # As if the worker had died after its audit records were written, but before it committed.
    consumer = await cluster.connection.consumer(group_id=topics.group)
    consumer.assign(rewound := [topic_partition(topics.requests, p) for p in places])
    await consumer.commit(dict.fromkeys(rewound, 0))
    await consumer.stop()
    await cluster.add_worker()

    async def audited_twice():
        return sum(len(record["requests"]) for record in await cluster.events(topics.audit)) >= 28

    await eventually(audited_twice)
    await cluster.workers.pop().stop()

    totals = json.loads((await cluster.cli("audit", "--summary", "--json")).out)
    assert (totals["requests"], totals["outcomes"]["error"]) == (14, 2)
    assert (totals["calls"], totals["avoided_calls"]) == (provider.stats.calls, 9)

    everything = {topic_partition(topics.results, p): RecordsToDelete(-1) for p in places}
    async with cluster.connection.admin() as admin:
        await admin.delete_records(everything)
    await (outbox := Outbox(cluster.connection)).start()
    outbox.send(topics.audit, 0, None, b'{"v":2}')
    await outbox.close()

    ran = await cluster.cli("replay", "--json")
    gaps = [each for each in lines(ran) if "gap" in each]
    assert sorted(each["id"] for each in gaps) == sorted(each["id"] for each in events)
    assert not any("body" in each for each in gaps) and ran.code == 1
    assert "Gap in 12 requests: the answer is no longer kept" in ran.err
    assert "1 audit record could not be read" in ran.err


def test_repeats_are_found_in_flat_memory():
    seen = Deduplicator()

    def audit(first, count):
        for start in range(first, first + count):
            for expected in (1, 0):
                # Far apart, as forwards and cancels leave them, which is the costliest case.
                outcomes = [
                    Outcome(caller="caller", id=str(start), result="cached", offset=start * 1000)
                ]
                seen.drop_repeats(
                    record := AuditRecord(
                        v=1, kind="hits", at=0, tenant="default", requests=outcomes
                    )
                )
                assert len(record.requests) == expected

    tracemalloc.start()
    try:
        audit(0, 10_000)
        early = tracemalloc.get_traced_memory()[1]
        audit(10_000, 40_000)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * early
    finally:
        tracemalloc.stop()


async def test_following_shows_requests_as_they_end(carpool):
    cluster = await carpool()
    earlier = await cluster.post(CHAT, chat("a"))

    async with running("audit", "--follow", env=cluster.env) as following:
        await following.says(earlier.headers["x-request-id"])
        later = await cluster.post(CHAT, chat("a"))
        await following.says(rf"{later.headers['x-request-id']} +cached")
        following.process.send_signal(signal.SIGINT)
        ran = await following.ended()

    assert ran.code == 0 and ran.out.count(earlier.headers["x-request-id"]) == 1
    assert "Requests   2 (1 called, 1 cached)" in ran.out


@pytest.mark.long
async def test_the_data_folder_is_enough(home, provider):
    unused = await command("audit")
    assert unused.code == 1 and "has not run with the data folder" in unused.err
    settings = Settings(
        routes={"main": {"base_url": f"{provider.url}/v1"}}, kafka={"partitions": 1}
    )
    async with (
        serving(settings, home / "data", kafka_port=0) as parts,
        aiohttp.ClientSession() as http,
        http.post(parts.url + CHAT, json=chat("kept")) as response,
    ):
        body = await response.read()
    await provider.stop()

    ran = await command("replay", "--raw")

    assert (ran.code, ran.out.encode()) == (0, body)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--since", "yesterday"), "--since: 'yesterday' is not a time"),
        (("--until", "01/02/2026"), "--until: '01/02/2026' is not a time"),
        (("--since", "1h", "--until", "2h"), "must be before"),
        (("--send", "--yes", "--tenant", ""), "--tenant is empty"),
        (("--outcome", "fine"), "'fine' is not one of called"),
        (("--fingerprint", "xyz"), "hexadecimal"),
        (("--offsets", "9-3"), "PARTITION:FIRST-LAST"),
        (("--offsets", "0:9-3"), "PARTITION:FIRST-LAST"),
        (("--id", "\udcff"), "not valid UTF-8"),
        (("--send", "--export", "a"), "cannot be used together"),
        (("--raw", "--json"), "cannot be used together"),
        (("--from", "a", "--serve", "b"), "cannot be used together"),
        (("--from", "absent.jsonl"), "Cannot read absent.jsonl"),
        (("--send",), "No provider is set"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(home, flags, message):
    ran = invoke("replay", *flags)

    assert ran.code == 1 and message in ran.err and len(ran.err.splitlines()) == 1


def test_times_and_offsets_are_read_as_people_write_them():
    def read(since=None, offsets=None):
        return read_filter(since=since, offsets=offsets)

    for moment in ("2026-08-01T09:30:00Z", "2026-08-01 11:30+02:00", "1785576600"):
        assert read(moment).since == 1785576600
    assert read("90m").since == pytest.approx(read("1.5H").since, abs=60)
    assert (read(offsets="3:7").partition, read(offsets="3:7").offsets) == (3, range(7, 8))
    assert read(offsets="0:-7").offsets == range(8)
    assert 10**12 in read(offsets="0:7-").offsets and 0 in read(offsets="0:").offsets
