"""Duplicates in, one provider call, every caller answered."""

import asyncio
import json
import random

import confluent_kafka

from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, eventually, said

PROMPT = "Why is the sky blue?"


def spelling(number):
    """The same request, as one of many programs might write it."""
    chance = random.Random(number)
    fields = list(
        chat(PROMPT + chance.choice(["", "\n"]), temperature=chance.choice([0, 0.0])).items()
    )
    fields += chance.choice([[], [("stream", False)]])
    chance.shuffle(fields)
    return json.dumps(dict(fields), indent=chance.choice([None, 1, 4]))


def hold(provider):
    """The provider answers once the event is set."""
    release = asyncio.Event()

    async def wait(call, request):
        await release.wait()

    provider.hook = wait
    return release


async def waiting(cluster, count):
    async def reached():
        return sum(report.waiters for report in await cluster.reports()) == count

    await eventually(reached)


async def test_200_duplicates_over_two_gateways_and_workers_make_one_call(carpool, provider):
    cluster = await carpool(workers=2, gateways=2, processes=True, sharing={"cache_ttl_s": 0})
    release = hold(provider)
    asking = asyncio.gather(*(cluster.post(CHAT, spelling(n), gateway=n) for n in range(200)))
    await waiting(cluster, 200)
    release.set()

    assert [said(each.json) for each in await asking] == [
        answer_for(provider.calls[0].prompt)
    ] * 200
    assert provider.stats.calls == 1
    (flight,) = await cluster.events(cluster.topics.audit, 1)
    assert (flight["kind"], flight["joined"], flight["fan_out"]) == ("flight", 200, 200)

    def logged():
        lines = [line for worker in cluster.workers for line in worker.log.read_text().splitlines()]
        return [json.loads(line)["id"] for line in lines if '"event":"flight"' in line]

    assert await eventually(logged) == [flight["flight"]]


async def test_the_same_from_an_unkeyed_librdkafka_producer(carpool, provider, kafka):
    cluster = await carpool(workers=2, gateways=0, sharing={"cache_ttl_s": 0}, tenants={"acme": {}})
    release = hold(provider)
    options = {"bootstrap.servers": kafka, "sticky.partitioning.linger.ms": 0}
    producer = confluent_kafka.Producer(options)
    for n in range(200):
        head = f'"v":1,"id":"r{n}","caller":"job-{n}","tenant":"acme","url":"{CHAT}"'
        producer.produce(cluster.topics.requests, f'{{{head},"body":{spelling(n)}}}')
    assert await asyncio.to_thread(producer.flush, 30) == 0
    await waiting(cluster, 200)
    release.set()

    await cluster.replies(200, "acme")
    records = await cluster.records(cluster.topics.replies("acme"))
    replies = {record.key.decode(): json.loads(record.value) for record in records}
    assert {key: each["id"] for key, each in replies.items()} == {
        f"job-{n}": f"r{n}" for n in range(200)
    }
    assert {said(each["body"]) for each in replies.values()} == {
        answer_for(provider.calls[0].prompt)
    }
    assert provider.stats.calls == 1


async def test_one_caller_expires_and_later_ones_get_the_same_call(carpool, provider):
    cluster = await carpool(gateways=0)
    release = hold(provider)
    event = {"caller": "c", "url": CHAT, "body": chat(PROMPT)}
    await cluster.produce(event | {"id": "patient"}, event | {"id": "hasty", "timeout_s": 0.5})
    (expired,) = await cluster.replies(1)
    assert (expired["id"], expired["status"], "body" in expired) == ("hasty", "expired", False)

    await cluster.produce(event | {"id": "later"})
    await waiting(cluster, 2)
    release.set()
    answered = (await cluster.replies(3))[1:]
    assert {(each["id"], said(each["body"])) for each in answered} == {
        ("patient", answer_for(PROMPT)),
        ("later", answer_for(PROMPT)),
    }
    assert provider.stats.calls == 1


async def test_malformed_events_are_dead_lettered_and_stall_nothing(carpool):
    cluster = await carpool(gateways=0)
    good = {"id": "good", "caller": "c", "url": CHAT, "body": chat(PROMPT)}
    deep = json.dumps(good | {"id": "deep"})[:-2] + ',"x":' + "[" * 100_000 + "]" * 100_000 + "}}"
    bad = [b"{not json", b"\xff\xfe", None, deep.encode(), good | {"tenant": "nobody"}]
    await cluster.produce(*bad, good | {"id": "new", "v": 9}, good)

    replies = {each["id"]: each for each in await cluster.replies(3)}
    assert replies["good"]["status"] == "ok"
    assert replies["deep"]["error"]["code"] == "invalid_request"
    assert replies["new"]["error"]["code"] == "invalid_request"
    letters = await cluster.events(cluster.topics.dead_letters, 6)
    assert len(letters) == 6
    assert "nobody" in letters[4]["reason"]["message"]
