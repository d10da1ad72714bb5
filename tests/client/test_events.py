"""Plain events from a Kafka client that is not ours, used as docs/kafka.md says."""

import asyncio
import json

import pytest
from aiohttp import web
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from carpool.schemas.events.public import Reply
from carpool.workflows.simulator import answer_body, answer_for, floats_for, stream_frames
from tests.gateway.helpers import answer_with, code_in, hold, hold_after, waiters
from tests.rigs.cluster import CHAT, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")


class Service:
    def __init__(self, cluster, name):
        self.name, self._topics, self._replies = name, cluster.topics, []
        address = {"bootstrap.servers": cluster.connection.address}
        self._producer = Producer(address)
        self.consumer = Consumer(address | {"group.id": name, "enable.auto.commit": False})
        topic = cluster.topics.replies("acme")
        partitions = self.consumer.list_topics(topic).topics[topic].partitions
        self.consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in partitions])

    def send(self, id, body=None, **fields):
        event = {"v": 1, "id": id, "caller": self.name, "tenant": "acme", "url": CHAT, "body": body}
        value = json.dumps(event | fields).encode()
        pieces = [value[at : at + 950_000] for at in range(0, len(value), 950_000)]
        for index, piece in enumerate(pieces):
            cut = {"partition": 1, "headers": {"carpool-piece": f"{id} {index} {len(pieces)}"}}
            self._producer.produce(self._topics.requests, piece, **cut if len(pieces) > 1 else {})
        self._producer.flush()

    def replies(self, id):
        while (record := self.consumer.poll(0)) is not None:
            if record.key() == self.name.encode():
                self._replies.append(Reply.model_validate_json(record.value()))
        return [reply for reply in self._replies if reply.id == id]

    async def final(self, id):
        return (await eventually(lambda: [r for r in self.replies(id) if r.status != "part"]))[0]

    async def text(self, id):
        await self.final(id)
        whole = bytearray()
        for reply in self.replies(id):
            whole[reply.at :] = reply.text.encode()
        return whole


@pytest.fixture
def service(cluster, prompt):
    service = Service(cluster, prompt)
    yield service
    service.consumer.close()


async def test_the_pages_event_from_many_producers_makes_one_call(cluster, sim, service):
    release, event = hold(sim), json.loads(*code_in("kafka", "json")) | {"caller": service.name}
    for n in range(20):
        service.send(**event | {"id": str(n)})
    await eventually(lambda: waiters(cluster) == 20)
    release.set()
    replies = await asyncio.gather(*(service.final(str(n)) for n in range(20)))

    assert [(each.status, said(each.body)) for each in replies] == [("ok", answer_for("Hi"))] * 20
    assert len(sim.calls) == 1


async def test_streams_are_live_and_can_be_joined_late(sim, service, prompt):
    release = hold_after(sim, 2)
    for id in ("early", "late"):
        service.send(id, chat(prompt, stream=True))
        await eventually(lambda id=id: service.replies(id))
    release.set()

    (call,) = sim.calls
    assert (
        await service.text("early") == await service.text("late") == b"".join(stream_frames(call))
    )


async def test_a_cancel_withdraws_the_request(sim, service, prompt):
    hold_after(sim, 2)
    service.send("r", chat(prompt, stream=True))
    await sim.wait_for_calls(1)
    service.send("r", kind="cancel")

    assert (await service.final("r")).status == "cancelled"
    await eventually(lambda: sim.calls[0].hung_up)


async def test_an_idempotency_key(sim, service, prompt):
    replies = []
    for id, text in enumerate((prompt, prompt, "another")):
        service.send(str(id), chat(text, temperature=1), idempotency_key=prompt)
        replies.append(await service.final(str(id)))

    assert said(replies[0].body) == said(replies[1].body) == sim.calls[0].text
    assert (replies[2].error.code, len(sim.calls)) == ("idempotency_conflict", 1)


async def test_a_job(sim, service, prompt):
    release = hold(sim)
    service.send("start", chat(prompt), job=prompt)
    await sim.wait_for_calls(1)
    service.send("early", kind="poll", job=prompt)
    assert (await service.final("early")).status == "pending"
    release.set()
    answer = await service.final("start")
    service.send("late", kind="poll", job=prompt)

    assert said(answer.body) == said((await service.final("late")).body) == answer_for(prompt)


async def test_many_inputs(service):
    service.send("r", {"model": "sim-embed", "input": list("xyx")}, url="/v1/embeddings")
    rows = (await service.final("r")).body["data"]

    assert [row["embedding"] for row in rows] == [floats_for(text, 8) for text in "xyx"]


async def test_a_request_in_pieces_and_an_answer_in_parts(sim, service, prompt):
    padding = "0123456789" * 300_000
    answer_with(sim, lambda call: web.json_response(answer_body(call) | {"padding": padding}))
    service.send("r", chat(prompt, padding=padding))
    answer = json.loads(await service.text("r"))

    assert len({answer["padding"], sim.calls[0].body["padding"], padding}) == 1


async def test_an_invalid_event_is_answered_with_its_cause(service):
    service.send("r", chat("a"), timeout=1)
    reply = await service.final("r")

    assert (reply.status, reply.error.message) == ("error", "timeout: unknown name")
