"""A bug, a damaged index, and what a stopped worker leaves behind."""

import asyncio
import time

import pytest

from carpool.schemas.planning.planner import Planner
from carpool.schemas.stored.control import Report
from carpool.streams.core.flights.table import Flights
from carpool.streams.runtime import intake
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.rigs.damage import pages, zero_page
from tests.rigs.scenes import all_committed, answers, event, finals
from tests.workflows.ingest.rig import Rig, texts, vectors_for


@pytest.mark.parametrize(("owner", "step"), [(Planner, "_plan"), (Flights, "start")])
async def test_a_record_that_raises_is_answered_and_dead_lettered(
    carpool, gate, monkeypatch, owner, step
):
    usual = getattr(owner, step)

    def with_a_bug(self, first, second):
        if b"poison" in (second if owner is Planner else first.plan.body):
            raise ZeroDivisionError
        return usual(self, first, second)

    monkeypatch.setattr(owner, step, with_a_bug)
    cluster = await carpool(gateways=0, kafka_settings={"partitions": 1})
    await cluster.produce(event("running", "slow"))
    await gate.holds("slow")
    await all_committed(cluster)
    await cluster.produce(
        event("before", "before"), event("bad", "poison"), event("after", "after")
    )
    await finals(cluster, 3)
    gate.open()

    replies = await finals(cluster, 4)
    assert replies["bad"]["error"]["code"] == "internal"
    assert answers(replies["before"], "before") and answers(replies["after"], "after")
    assert answers(replies["running"], "slow") and gate.calls("slow") == 1
    (letter,) = await cluster.events(cluster.topics.dead_letters, 1)
    assert "poison" in letter["event"]


@pytest.mark.parametrize("where", [0.3, 0.6, 0.9])
async def test_an_index_with_zeroed_pages_is_rebuilt(carpool, provider, where):
    cluster = await carpool(route={"embedding_ttl_s": 86_400})
    rig, own = Rig(cluster, provider), texts(600)
    keyed = CHAT, chat("x" * 20_000, temperature=1), {"idempotency-key": "k"}
    await rig.embed(own)
    first = await cluster.post(*keyed)
    await cluster.workers.pop().stop()
    index = cluster.folder / "index" / "0.sqlite"
    for page in (int(pages(index) * where), pages(index) - 1):
        zero_page(index, page)
    provider.reset()
    await cluster.add_worker()

    assert await rig.embed(own) == vectors_for(own)
    assert (await cluster.post(*keyed)).body == first.body
    assert provider.calls == []


async def test_work_that_expired_while_no_worker_ran_makes_no_call(carpool, gate, provider):
    kafka = {"session_timeout_s": 1.5}
    cluster = await carpool(gateways=0, processes=True, kafka_settings=kafka)
    deadline = time.time() + (timeout_s := 4)
    prompts = [f"slow {number}" for number in range(40)]
    await cluster.produce(*(event(each, each, timeout_s=timeout_s) for each in prompts))
    await all_committed(cluster)
    await cluster.workers.pop().kill()
    await asyncio.sleep(deadline + 0.5 - time.time())
    provider.reset()
    await cluster.add_worker()

    assert {each["status"] for each in (await finals(cluster, 40)).values()} == {"expired"}
    await cluster.produce(event("after", "after"))
    await finals(cluster, 41)
    assert [call.prompt for call in provider.calls] == ["after"]


@pytest.mark.parametrize("end", ["stop", pytest.param("kill", marks=pytest.mark.long)])
async def test_gateways_go_back_to_the_settings_of_the_workers_that_live(carpool, end):
    async def status():
        return (await cluster.post(CHAT, chat("Why?"))).status

    async def is_refused():
        return await status() == 404

    async def is_served():
        return await status() == 200

    cluster = await carpool(kafka_settings={"session_timeout_s": 1.5})
    cluster.configure(routes={"main": cluster.values["routes"]["main"] | {"models": ["other"]}})
    mistaken = await cluster.add_worker(process=True)
    await eventually(is_refused)
    await getattr(mistaken, end)()

    await eventually(is_served, 30)
    assert said((await cluster.post(CHAT, chat("So?"))).json) == answer_for("So?")


async def test_a_rebalance_does_not_make_a_worker_forget_a_disturbance(carpool, monkeypatch):
    async def during_an_outage(*_):
        monkeypatch.undo()
        checking.set()
        await asyncio.Future()

    cluster = await carpool(gateways=0, kafka_settings={"partitions": 1})
    worker, checking = cluster.workers[0].parts.worker, asyncio.Event()
    monkeypatch.setattr(intake, "survey_requests", during_an_outage)
    worker.intake._reader._disturbance.seen = True
    await checking.wait()
    await worker._rebalancer.on_revoked()
    worker._rebalancer.on_assigned({0}, unbroken=True)
    worker._rebalancer.on_recovered()

    await eventually(lambda: worker.partitions[0].position.marks_since, 10)


async def test_a_report_that_kafka_loses_does_not_end_the_heartbeat(carpool, monkeypatch):
    def lose(message):
        if isinstance(message, Report):
            monkeypatch.undo()
            lost.set_result(message.sequence)

    cluster = await carpool(gateways=0, kafka_settings={"partitions": 1})
    worker, lost = cluster.workers[0].parts.worker, asyncio.Future()
    monkeypatch.setattr(worker._heartbeat, "_publish", lose)
    sequence = await lost
    worker.intake._reader._disturbance.seen = True

    reports = worker._control.cluster.reports
    await eventually(
        lambda: worker.name in reports and reports[worker.name].sequence > sequence + 1, 10
    )
