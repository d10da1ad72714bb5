"""`worker.memory_mb` bounds a real worker process, whatever the answers and however many wait."""

import asyncio
import json
import sys
from contextlib import aclosing
from pathlib import Path

import pytest
from aiohttp import web

from carpool.schemas.events import wire
from carpool.transport.reader import Reader
from carpool.workflows.simulator import send_frames, stream_frames
from tests.dispatch.rig import Provider, Rig, codes, completion, simulated
from tests.rigs.cluster import CHAT, chat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
long = pytest.mark.long
MEMORY_MB = 512


def event(name, body, url=CHAT, caller="test", keyed=False):
    key = {"idempotency_key": name} if keyed else {}
    return {"v": 1, "id": name, "caller": caller, "url": url, "body": body} | key


def peak_mb(cluster):
    status = Path(f"/proc/{cluster.workers[0].process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) // 1024
    print(f"The worker peaked at {peak} MB")
    return peak


def answer_with(provider, size, together=1):
    """Answer "large" prompts with so many bytes, once so many calls have come."""
    body, barrier = json.dumps(completion("x" * size).body).encode(), asyncio.Barrier(together)

    async def hook(call, request):
        if call.prompt.startswith("large"):
            await barrier.wait()
            response = web.StreamResponse(headers={"content-type": "application/json"})
            await response.prepare(request)
            for at in range(0, len(body), 2**18):
                await response.write(body[at : at + 2**18])
            return response

    provider.hook = hook
    return len(body)


async def finals(cluster):
    """Each final reply's id and size, as it comes. Nothing is kept, since it may be gigabytes."""
    topic, sizes = cluster.topics.replies("default"), {}
    async with Reader(cluster.connection, following=True) as reader:
        starts = {(topic, number): 0 for number in await reader.partitions(topic)}
        async for _, run in reader.follow(starts):
            for reply in (wire.read_reply(record.value) for record in run):
                assert reply.error is None and reply.at == sizes.get(reply.id, 0)
                sizes[reply.id] = reply.at + len(reply.content)
                if reply.status != "part":
                    yield reply.id, sizes.pop(reply.id)


async def answered(cluster, count):
    sizes = {}
    async with asyncio.timeout(100), aclosing(finals(cluster)) as replies:
        while len(sizes) < count:
            name, sizes[name] = await anext(replies)
    return sizes


@pytest.mark.parametrize(
    ("count", "keyed"),
    [(14, False), pytest.param(40, False, marks=long), pytest.param(20, True, marks=long)],
)
async def test_many_large_answers_at_once(carpool, provider, count, keyed):
    size = answer_with(provider, 20_000_000, together=count)
    cluster = await carpool(processes=True, gateways=0, route={"max_attempts": 1})
    await cluster.produce(*(event(str(n), chat(f"large {n}"), keyed=keyed) for n in range(count)))
    await provider.wait_for_calls(count)
    await cluster.produce(event("small", chat("small")))
    sizes = await answered(cluster, count + 1)
    assert list(sizes)[-1] != "small"
    assert list(sizes.values()).count(size) == count
    assert peak_mb(cluster) < MEMORY_MB


@simulated
async def test_large_answers_wait_for_kafka_without_timing_out_and_small_ones_pass():
    def decide(call):
        return completion("x" * 2_000_000) if call.prompt == "large" else None

    route = {"total_timeout_s": 1, "max_attempts": 1}
    async with Rig(Provider(decide), main=route, worker={"memory_mb": 8}) as rig:
        kafka = rig.workers[0].dispatcher._memory.unwritten
        kafka.large_size = 2**30
        large = [rig.send(chat("large")) for _ in range(5)]
        await asyncio.sleep(10)
        assert codes(await rig.burst(5)) == ["ok"] * 5
        assert not any(each.done.done() for each in large)
        kafka.large_size = 0
        assert codes(await asyncio.gather(*large)) == ["ok"] * 5


@pytest.mark.parametrize("cached", [False, pytest.param(True, marks=long)])
@pytest.mark.parametrize("count", [1300, pytest.param(2500, marks=long)])
async def test_many_waiters_on_a_large_answer(carpool, provider, count, cached):
    size = answer_with(provider, 400_000, together=1 if cached else 2)
    cluster = await carpool(processes=True, gateways=0, kafka_settings={"partitions": 1})
    if cached:
        await cluster.produce(event("first", chat("large")))
        await answered(cluster, 1)
    waiters = [event(str(n), chat("large"), caller=f"c{n}") for n in range(count)]
    # On one partition, the last is read last, and its call lets both be answered.
    await cluster.produce(*waiters, event("last", chat("large" if cached else "large too")))
    await answered(cluster, 5)
    await cluster.produce(event("small", chat("small")))
    sizes = await answered(cluster, count + 2 + cached)
    assert list(sizes).index("small") < count * 0.9
    assert list(sizes.values()).count(size) == count + 1 + cached
    assert peak_mb(cluster) < MEMORY_MB


@long
@pytest.mark.timeout(300)
async def test_many_long_streams(carpool, provider):
    count, barrier, sizes = 300, asyncio.Barrier(300), []

    async def hook(call, request):
        first, token, *rest = stream_frames(call)
        response = await send_frames(call, request, [first])
        for _ in range(40):
            await response.write(token * 100)
        await barrier.wait()
        await response.write(ending := b"".join(rest))
        sizes.append(len(first) + 4000 * len(token) + len(ending))
        return response

    provider.hook = hook
    cluster = await carpool(processes=True, gateways=0)
    await cluster.produce(*(event(str(n), chat(str(n), stream=True)) for n in range(count)))
    assert sorted((await answered(cluster, count)).values()) == sorted(sizes)
    assert peak_mb(cluster) < MEMORY_MB


@long
async def test_large_batches_of_vectors_as_floats(carpool, provider):
    row = json.dumps([-0.012345678901234567] * 3072)

    async def hook(call, request):
        response = web.StreamResponse(headers={"content-type": "application/json"})
        await response.prepare(request)
        for number in range(len(call.inputs)):
            before = "," if number else '{"data": ['
            await response.write(f'{before}{{"embedding": {row}}}'.encode())
        await response.write(b"]}")
        return response

    provider.hook = hook
    # Inputs are merged this far only when calls are scarce.
    options = {"route": {"rpm": 30}, "kafka_settings": {"partitions": 1}}
    cluster = await carpool(processes=True, gateways=0, **options)
    bodies = [
        {"model": "sim-embed", "input": str(n), "encoding_format": "base64"} for n in range(8192)
    ]
    await cluster.produce(*(event(body["input"], body, "/v1/embeddings") for body in bodies))
    assert min((await answered(cluster, len(bodies))).values()) > 3072 * 4
    assert max(len(call.inputs) for call in provider.calls) > 1000
    assert peak_mb(cluster) < MEMORY_MB
