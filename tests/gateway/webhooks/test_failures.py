"""Refusals, outages and killed processes: whatever was acknowledged is delivered, and only that."""

import asyncio
import signal
import time

import psutil
import pytest

from carpool.transport.broker import Broker
from carpool.transport.connection import despite_outages
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import Cluster, chat, eventually
from tests.rigs.webhooks import SCHEMES, burst, deliver, hook, prebuilt, signed

QUICK_FAILOVER = {"session_timeout_s": 3}


async def test_a_wrong_missing_or_stale_signature_gets_401_and_writes_nothing(carpool):
    cluster = await carpool(webhooks={name: hook(**own) for name, own in SCHEMES.items()})
    body = b'{"text": "refused"}'
    for scheme in SCHEMES:
        attempts = [{}, signed(scheme, body, secret="whsec_d3Jvbmc=")]
        if scheme not in ("gitlab", "token"):
            attempts.append(signed(scheme, body + b" "))
        if scheme in ("standard", "stripe", "hmac"):
            attempts.append(signed(scheme, body, at=time.time() - 400))
        for headers in attempts:
            response = await cluster.post(f"/webhooks/{scheme}", body, headers)
            assert (response.status, response.json["error"]["code"]) == (401, "unauthorized")
    assert (await cluster.post("/webhooks/unknown", body)).status == 404
    assert (await cluster.get("/webhooks/github")).status == 405

    await cluster.gateways.pop().stop()  # It writes whatever it still has.
    topics = cluster.topics
    for topic in (topics.requests, topics.audit, topics.dead_letters, topics.replies("default")):
        assert await cluster.records(topic) == []


async def test_a_bad_template_stops_the_gateway_with_the_settings_name(kafka, provider, tmp_path):
    webhooks = {"tickets": hook(body=chat("{{ payload.text"))}
    ran = await Cluster(kafka, provider.url, tmp_path, webhooks=webhooks).cli(
        "gateway", "--port", 0
    )
    assert ran.code == 1
    assert "webhooks.tickets.body.messages.0.content" in ran.err
    assert "Traceback" not in ran.err


async def test_deliveries_wait_out_a_providers_outage(carpool, provider, receiver):
    cluster = await carpool(webhooks={"w": hook(callback_url=receiver.url)})
    await provider.stop()
    for number in range(20):
        assert (await deliver(cluster, "w", str(number), {"text": number})).status == 202
    await cluster.events(cluster.topics.requests, 40)  # The worker has asked for each.
    await provider.start()

    assert {each.said for each in await receiver.has(20)} == {answer_for(str(n)) for n in range(20)}
    assert provider.stats.calls == 20


async def test_killing_a_worker_and_a_gateway_mid_burst_loses_no_acknowledged_delivery(
    carpool, provider, receiver
):
    told = {"callback_url": receiver.url}
    latest = {"entity": "{{ payload.n % 20 }}", "version": "{{ payload.n }}", "max_wait_ms": 20}
    cluster = await carpool(
        webhooks={"each": hook(**told), "latest": hook(**latest, **told)},
        kafka_settings=QUICK_FAILOVER,
        workers=2,
        gateways=2,
        processes=True,
    )
    acks, sent, over = {}, [], False

    def requests():
        while not over:
            sent.append(name := "latest" if len(sent) % 7 else "each")
            number = len(sent) - 1
            yield prebuilt(name, "standard", str(number), {"n": number, "text": number})

    urls = [each.url for each in cluster.gateways]
    sending = asyncio.create_task(burst(urls, requests(), 8, acks))
    for victim in (cluster.gateways[0], cluster.workers[0]):
        enough = len(acks) + 500, len(receiver.tries) + 20
        await eventually(lambda n=enough: len(acks) >= n[0] and len(receiver.tries) >= n[1])
        await victim.kill()
    enough = len(acks) + 500
    await eventually(lambda: len(acks) >= enough)
    over = True
    await sending

    assert {each.status for each in acks.values()} == {0, 202}
    acknowledged = sorted(number for number, each in acks.items() if each.status == 202)
    every = {number for number in acknowledged if sent[number] == "each"}
    last = {number % 20: number for number in acknowledged if sent[number] == "latest"}

    def numbers(webhook):
        return [int(each.reply["id"]) for each in receiver.taken(webhook)]

    await eventually(lambda: every <= set(numbers("each")))
    await eventually(lambda: set(last.values()) <= set(numbers("latest")))
    assert all(each.said == answer_for(each.reply["id"]) for each in receiver.tries)
    assert len({(each.id, each.reply["id"]) for each in receiver.tries}) == len(
        {each.reply["id"] for each in receiver.tries}
    )
    replied = [int(r["id"]) for r in await cluster.replies() if r["caller"] == "webhook:latest"]
    for results in (numbers("latest"), replied):
        for entity in last:
            own = [number for number in results if number % 20 == entity]
            assert own == sorted(own)


async def test_a_callback_is_retried_under_one_id_through_a_kill_and_a_restart(
    carpool, provider, receiver
):
    cluster = await carpool(
        webhooks={"w": hook(callback_url=receiver.url)},
        kafka_settings=QUICK_FAILOVER,
        workers=0,
        gateways=0,
    )
    worker = await cluster.add_worker(process=True)
    await cluster.add_gateway()
    receiver.status = 500
    await deliver(cluster, "w", "d1", {"text": "again and again"})
    await eventually(lambda: len(receiver.tries) >= 3)
    await worker.kill()

    tries = len(receiver.tries)
    # It has no index, so the delivery id can only be remembered through Kafka.
    cluster.folder /= "elsewhere"
    await cluster.add_worker()
    await eventually(lambda: len(receiver.tries) > tries)
    await deliver(cluster, "w", "d1", {"text": "again and again"})
    await cluster.workers.pop().stop()
    receiver.status = 200
    await cluster.add_worker()

    ended = await eventually(lambda: duplicates(cluster))
    (taken,) = await receiver.has(1)
    assert ended == ["d1"]
    assert {(each.id, each.said) for each in receiver.tries} == {(taken.id, taken.said)}
    assert provider.stats.calls == 1


async def duplicates(cluster):
    records = await despite_outages(lambda: cluster.events(cluster.topics.audit))
    return [each[1] for record in records for each in record["requests"] if each[2] == "duplicate"]


@pytest.mark.long
async def test_without_kafka_a_delivery_gets_503_and_its_retry_one_call(
    provider, receiver, tmp_path
):
    broker = Broker(tmp_path / "kafka", brief=True)
    await asyncio.to_thread(broker.start)
    try:
        webhooks = {"w": hook(callback_url=receiver.url)}
        async with Cluster(broker.address, provider.url, tmp_path, webhooks=webhooks) as cluster:
            java = psutil.Process(broker.pid)
            java.send_signal(signal.SIGSTOP)
            try:
                for payload in ({"text": "wait"}, {"text": "wait"}, {"lacks": "text"}):
                    refused = await deliver(cluster, "w", "d1", payload)
                    assert (refused.status, "retry-after" in refused.headers) == (503, True)
            finally:
                java.send_signal(signal.SIGCONT)

            async def accepted():
                return (await deliver(cluster, "w", "d1", {"text": "wait"})).status == 202

            await eventually(accepted)
            await eventually(lambda: duplicates(cluster))
            assert len({each.id for each in await receiver.has(1)}) == provider.stats.calls == 1
    finally:
        await asyncio.to_thread(broker.stop)


@pytest.mark.long
async def test_a_frozen_worker_that_wakes_sends_no_callback_after_its_successors(carpool, receiver):
    own = hook(entity="{{ payload.id }}", quiet_ms=0, callback_url=receiver.url)
    cluster = await carpool(webhooks={"w": own}, kafka_settings=QUICK_FAILOVER, processes=True)

    async def send(text):
        await deliver(cluster, "w", text, [{"id": id, "text": text} for id in range(20)])

    def tried(text):
        return [each for each in receiver.tries if each.said == answer_for(text)]

    receiver.status = 500
    await send("old")
    await eventually(lambda: len(tried("old")) >= 40)
    frozen = cluster.workers[0]
    frozen.signal(signal.SIGSTOP)
    await send("new")
    await cluster.add_worker()
    await eventually(lambda: len({each.id for each in tried("new")}) == 20)
    receiver.status, before = 200, len(tried("old"))
    frozen.signal(signal.SIGCONT)

    await cluster.balanced(2)
    await eventually(lambda: len({each.id for each in receiver.taken()}) >= 20)
    assert len(tried("old")) == before
