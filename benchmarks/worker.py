"""Requests per CPU second of a worker, beside a plain Faust agent on the same events."""

import asyncio
import random
import sys
import time
from typing import NamedTuple

import confluent_kafka

from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.transport.reader import Reader
from tests.rigs.cluster import CHAT, Cluster, chat

from . import rig

PARTITIONS = 16
_OPTIONS = wire.write_options({"url": CHAT})
# The producer keeps this far ahead, so a worker always has work but never a long backlog.
_AHEAD_BYTES = 12_000_000


class Load(NamedTuple):
    name: str
    count: int
    duplicates: float
    keys: str = "uniform"
    size: int = 600
    keyed: bool = True


LOADS = [
    Load("99% duplicates", 300_000, 0.99),
    Load("90% duplicates", 150_000, 0.9),
    Load("99% duplicates, unkeyed", 200_000, 0.99, keyed=False),
    Load("99% duplicates, Zipf, 200 B", 300_000, 0.99, "zipf", 200),
    Load("one hot key", 300_000, 1),
    Load("99% duplicates, 20 KB", 30_000, 0.99, size=20_000),
    Load("99% duplicates, 200 KB", 5_000, 0.99, size=200_000),
]


def events(load, planner, seed, count):
    """Keys and values. New prompts come evenly throughout, and the rest repeat earlier ones."""
    chance, seen = random.Random(f"{seed} {load.name}"), []
    for number in range(count):
        if not seen or chance.random() >= load.duplicates:
            body = rig.body(f"{seed}/{count}", number, load.size)
            seen.append(chosen := (planner.plan(_OPTIONS, body).fingerprint, body))
        elif load.keys == "zipf":
            chosen = seen[int((len(seen) + 1) ** chance.random()) - 1]
        else:
            chosen = chance.choice(seen)
        event = wire.write_event(f"r{number}", f"caller-{number % 64}", _OPTIONS, chosen[1])
        yield chosen[0] if load.keyed else None, event


async def _drive(cluster, pid, load, seed, count):
    """CPU seconds of the worker and of the broker, and the time, until all are answered."""
    address, topic = cluster.connection.address, cluster.topics.replies("default")
    producer = confluent_kafka.Producer({"bootstrap.servers": address, "linger.ms": 20})
    planner, broker = Planner(cluster.settings.policy()), rig.listener_of(address)
    prepared = list(events(load, planner, seed, count))
    ahead = _AHEAD_BYTES // load.size
    async with Reader(cluster.connection) as reader:

        async def answered():
            return sum((await reader.ends(topic, range(PARTITIONS))).values())

        before = await answered()
        began = rig.cpu_s(pid), rig.cpu_s(broker), time.perf_counter()
        sent = 0
        async with asyncio.timeout(600):
            while (done := await answered() - before) < count:
                for key, value in prepared[sent : (sent := max(sent, done + ahead))]:
                    producer.produce(cluster.topics.requests, value, key)
                producer.poll(0)
                await asyncio.sleep(0.05)
        took_s = time.perf_counter() - began[2]
        producer.flush()
        await asyncio.sleep(0.5)  # The last audit records and commits count too.
    return rig.cpu_s(pid) - began[0], rig.cpu_s(broker) - began[1], took_s


async def _measure(cluster, pid, load, seed, count):
    await _drive(cluster, pid, load, seed, max(10, count // 20))
    return await _drive(cluster, pid, load, seed, count)


async def _carpool(cluster, load, seed, count):
    worker = await cluster.add_worker(process=True)
    costs = await _measure(cluster, worker.process.pid, load, seed, count)
    replies = await cluster.records(cluster.topics.replies("default"))
    assert all(wire.read_reply(each.value).status == "ok" for each in replies)
    return costs


async def _plain(cluster, load, seed, count, answer):
    await (await cluster.add_worker(process=True)).stop()  # It makes the topics.
    env = {"KAFKA": cluster.connection.address, "PREFIX": cluster.topics.prefix}
    env |= {"PARTITIONS": str(PARTITIONS), "ANSWER": answer}
    port, folder = rig.free_port(), cluster.folder
    command = sys.executable, "-m", "benchmarks.faust_agent", "-L", "uvloop", "--datadir", folder
    async with rig.server(folder / "faust.log", port, *command, "worker", "-p", port, env=env) as p:
        return await _measure(cluster, p.pid, load, seed, count)


async def run(kafka, folder, seed, scale=1, loads=LOADS):
    rows = []
    async with rig.simulated(folder) as provider:

        def cluster():
            settings = {"workers": 0, "gateways": 0, "kafka_settings": {"partitions": PARTITIONS}}
            return Cluster(kafka, provider.url, folder, **settings)

        for load in loads:
            count = int(load.count * scale)
            async with cluster() as own:
                worker_s, broker_s, took_s = await _carpool(own, load, seed, count)
            # Its cost per event does not depend on their number, and it is slow.
            fewer = max(count // 5, min(count, 5000))
            async with cluster() as other:
                asked = chat(rig.text(seed, 0, load.size))
                async with other.http.post(provider.url + CHAT, json=asked) as response:
                    answer = await response.text()
                plain_s, *_ = await _plain(other, load, seed, fewer, answer)
            rows.append(
                {
                    "workload": load.name,
                    "Carpool, per CPU s": round(count / worker_s),
                    "plain Faust, per CPU s": round(fewer / plain_s),
                    "ratio": round(count / worker_s / (fewer / plain_s), 1),
                    "Carpool, per s": round(count / took_s),
                    "broker CPU µs each": round(broker_s / count * 1e6, 1),
                }
            )
    return rows
