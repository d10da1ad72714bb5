"""Kafka loses the ends of its logs, and gives the same offsets to other records."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest

from carpool.client import AsyncClient, CarpoolError
from carpool.schemas.stored.audit import read_dead_letter
from carpool.schemas.stored.control import Purge
from carpool.transport.broker import Broker
from carpool.transport.control import Control
from carpool.workflows.simulator import answer_for
from tests.chaos.brokers import free_ports
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said
from tests.rigs.damage import cut, segments
from tests.rigs.scenes import RESPONSES, acting, all_committed, answers, event, finals
from tests.rigs.webhooks import ENVIRONMENT, Receiver, deliver, hook

pytestmark = pytest.mark.timeout(240)
TWO_TENANTS = {"a": {}, "b": {}}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """A plain Kafka node: unlike the embedded broker, it restores nothing that it has lost."""
    port, controller = free_ports(2)
    properties = {
        "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
    }
    broker = Broker(tmp_path_factory.mktemp("kafka"), port, properties=properties, brief=True)
    broker.start()
    yield broker
    broker.stop(grace_s=0)


@pytest.fixture
def start(broker, provider, tmp_path):
    def cluster(**values):
        kafka = {"partitions": 2, "session_timeout_s": 2}
        values = {"processes": True, "gateways": 0, "kafka_settings": kafka} | values
        return Cluster(broker.address, provider.url, tmp_path, **values)

    return cluster


@asynccontextmanager
async def power_cut(broker, *parts):
    for part in parts:
        await part.kill()
    await asyncio.to_thread(broker.stop, grace_s=0)
    yield
    await asyncio.to_thread(broker.start)


def prompt_of(job):
    return f"slow {job} " + "x" * 5000  # Too large for a row, which names it by its offset.


def client_of(cluster, tenant):
    return AsyncClient(tenant=tenant, **cluster.settings.kafka.model_dump(exclude_unset=True))


async def submit(cluster, tenant, count):
    jobs = [f"{tenant}{number}" for number in range(count)]
    async with client_of(cluster, tenant) as client:
        for job in jobs:
            await client.submit(CHAT, chat(prompt_of(job), temperature=1), idempotency_key=job)
    return jobs


async def outcomes(cluster, tenant, jobs):
    """Each job's text, or else the code of its error."""

    async def outcome(job):
        try:
            return said((await eventually(lambda: client.poll(job))).body).partition(" #")[0]
        except CarpoolError as error:
            return error.code

    async with client_of(cluster, tenant) as client:
        return dict(zip(jobs, await asyncio.gather(*map(outcome, jobs)), strict=True))


async def test_no_job_gets_the_answer_to_whatever_took_its_offset(broker, start, gate):
    async with start(tenants=TWO_TENANTS) as cluster:
        before = await submit(cluster, "a", 60)
        await gate.holds(*map(prompt_of, before))
        await all_committed(cluster)
        async with power_cut(broker, cluster.workers.pop()):
            for segment in segments(broker, cluster.topics.requests):
                cut(segment, segment.stat().st_size // 2)
        after = await submit(cluster, "b", 300)  # The log is longer than ever when a worker looks.
        gate.open()
        worker = await cluster.add_worker()

        assert await outcomes(cluster, "b", after) == {j: answer_for(prompt_of(j)) for j in after}
        ended = await outcomes(cluster, "a", before)
        lost = [job for job in before if ended[job] != answer_for(prompt_of(job))]
        assert lost and {ended[job] for job in lost} == {"lost"}
        assert "Kafka lost the end of requests" in worker.log.read_text()
        letters = await cluster.records(cluster.topics.dead_letters)
        events = [read_dead_letter(each.value).event for each in letters]
        assert {json.loads(each)["job"] for each in events if each} == set(lost)
        assert (await cluster.cli("dlq", "list")).code == 0

        again = await submit(cluster, "a", 60)
        assert await outcomes(cluster, "a", again) == {j: answer_for(prompt_of(j)) for j in again}


@pytest.mark.long
async def test_a_hundred_bytes_less_of_any_log_is_said_and_outlived(broker, start, gate):
    async with start(kafka_settings={"partitions": 1, "session_timeout_s": 2}) as cluster:
        await cluster.produce(event("act", "", url=RESPONSES, body=acting("slow act")))
        await cluster.produce(event("small", "slow small"))
        await gate.holds("slow act", "slow small")
        await all_committed(cluster)
        await cluster.produce(event("large", prompt_of("large")))
        await gate.holds(prompt_of("large"))
        await all_committed(cluster)
        async with power_cut(broker, cluster.workers.pop()):
            for segment in segments(broker, cluster.topics.requests):
                cut(segment, 100)
            for segment in segments(broker, cluster.topics.journal):
                cut(segment, 2**30)
        gate.open()
        worker = await cluster.add_worker()
        await cluster.produce(event("after", "after"))

        replies = await finals(cluster, 3)
        assert answers(replies["small"], "slow small") and answers(replies["after"], "after")
        assert replies["act"]["error"]["code"] == "outcome_unknown"
        assert gate.calls("slow act") == 1
        for topic in ("requests", "the journal"):
            assert f"Kafka lost the end of {topic}" in worker.log.read_text()


@pytest.mark.long
async def test_running_parts_serve_all_that_comes_after_a_loss(broker, start, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)

    async def ask(prompts):
        answered = await asyncio.gather(*(cluster.post(CHAT, chat(each)) for each in prompts))
        assert [said(each.json) for each in answered] == list(map(answer_for, prompts))

    async def is_served():
        return (await cluster.post(CHAT, chat("Is it back?"))).status == 200

    async with Receiver() as receiver:
        entity = hook(entity="{{ payload.door }}", quiet_ms=0, callback_url=receiver.url)
        async with start(gateways=1, webhooks={"w": entity}) as cluster:
            for number in range(20):
                await ask([f"before {number}"])
            await deliver(cluster, "w", "1", {"door": 1, "text": "open"})
            await receiver.has(1)
            await all_committed(cluster)
            async with power_cut(broker):
                for topic in (cluster.topics.requests, cluster.topics.replies("default")):
                    for segment in segments(broker, topic):
                        cut(segment, segment.stat().st_size * 3 // 4)

            await eventually(is_served)
            await deliver(cluster, "w", "2", {"door": 1, "text": "closed"})
            await ask([f"after {number}" for number in range(20)])
            first, *_, last = await receiver.has(2)
            assert last.said == answer_for("closed")
            assert last.reply["source"]["sequence"] > first.reply["source"]["sequence"]


async def test_live_workers_restore_what_control_has_lost(broker, start):
    async def stored():
        await (control := Control(cluster.connection)).start()
        await control.close()
        return control.cluster

    async def has_settings_and_purge():
        return (found := await stored()).policy and found.purges

    async with start(processes=False) as cluster:
        worker = cluster.workers[0].parts.worker
        worker._announcer.publish(Purge(at=time.time()))
        await eventually(lambda: worker._control.cluster.purges)
        async with power_cut(broker):
            for segment in segments(broker, cluster.topics.control):
                cut(segment, 2**30)

        await eventually(has_settings_and_purge, 40)
        await cluster.add_gateway()
        assert said((await cluster.post(CHAT, chat("Why?"))).json) == answer_for("Why?")
