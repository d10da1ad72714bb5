"""Each kind of call through each interface, beside a direct call to an instant provider.

They go one at a time and none repeats, on an account that two tenants share.
"""

import os
import secrets
import statistics
import time
from base64 import b64encode
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import NamedTuple
from unittest import mock

import confluent_kafka
import orjson

from carpool.schemas.events.topics import partition_of
from tests.rigs.cluster import CHAT, Cluster, chat

from . import rig
from .prose import prose

_TENANT, _KEY = "a", "key-of-tenant-a"
_KEYS = {"BENCH_KEY_A": _KEY, "BENCH_KEY_B": "key-of-tenant-b"}
_ROUNDS, _CALLER = 60, "bench"
_FORM = (
    b'--cut\r\nContent-Disposition: form-data; name="model"\r\n\r\nsim-whisper\r\n'
    b'--cut\r\nContent-Disposition: form-data; name="file"; filename="sound.wav"\r\n\r\n%b\r\n'
    b"--cut--\r\n"
)
_AS_HEADERS = {
    "content_type": "content-type",
    "idempotency_key": "idempotency-key",
    "tier": "x-carpool-tier",
}


class Call(NamedTuple):
    url: str
    body: dict | bytes | None
    options: dict = {}  # noqa: RUF012

    @property
    def content(self):
        return orjson.dumps(self.body) if isinstance(self.body, dict) else self.body


def _calls(name, conversation):
    """No other `name` gives the same ones."""
    short, long = prose(name, 600), prose(f"{name} long", 300_000)
    message = chat(short, model="claude-sonnet-5", max_tokens=100)
    version = {"headers": {"anthropic-version": "2023-06-01"}}
    texts = [long[at : at + 600] for at in range(0, 256 * 600, 600)]
    return {
        "chat": Call(CHAT, chat(short)),
        "chat, 300 KB": Call(CHAT, chat(long)),
        "chat, on flex": Call(CHAT, chat(f"flex {short}"), {"tier": "economy"}),
        "chat, idempotency key": Call(CHAT, chat(f"keyed {short}"), {"idempotency_key": name}),
        "Anthropic message": Call("/v1/messages", message, version),
        "Anthropic stream": Call("/v1/messages", message | {"stream": True}, version),
        "embedding, 1 text": Call("/v1/embeddings", _embedding([short])),
        "embedding, 256 texts": Call("/v1/embeddings", _embedding(texts)),
        "rerank, 20 documents": Call(
            "/v1/rerank", {"model": "sim-rerank", "query": short, "documents": texts[:20]}
        ),
        "response, its ids kept": Call("/v1/responses", {"model": "sim-chat", "input": short}),
        "speech, 185 KB back": Call("/v1/audio/speech", {"model": "sim", "input": short}),
        "transcription of 300 KB": Call(
            "/v1/audio/transcriptions",
            _FORM % long.encode(),
            {"content_type": "multipart/form-data; boundary=cut"},
        ),
        "read, its id checked": Call(f"/v1/conversations/{conversation}", None, {"method": "GET"}),
    }


def _embedding(texts):
    return {"model": "sim-embed", "input": texts, "encoding_format": "base64"}


async def _by_http(session, base_url, call):
    given = call.options
    headers = {"authorization": f"Bearer {_KEY}", "content-type": "application/json"}
    headers |= {header: given[name] for name, header in _AS_HEADERS.items() if name in given}
    async with session.request(
        given.get("method", "POST"),
        base_url + call.url,
        data=call.content,
        headers=headers | given.get("headers", {}),
    ) as response:
        body = await response.read()
    assert response.status == 200, body


async def _by_client(client, call):
    await client.request(call.url, call.content, **call.options)


class _Kafka:
    """Plain events from librdkafka, with no key, so most are forwarded."""

    def __init__(self, cluster):
        kafka, topics = cluster.settings.kafka, cluster.topics
        servers, self._requests = {"bootstrap.servers": kafka.bootstrap_servers}, topics.requests
        self._producer = confluent_kafka.Producer(servers | {"linger.ms": 0})
        self._consumer = confluent_kafka.Consumer(servers | {"group.id": _CALLER})
        place = topics.replies(_TENANT), partition_of(_CALLER, kafka.partitions)
        self._consumer.assign([confluent_kafka.TopicPartition(*place, offset=0)])

    def close(self):
        self._producer.close()
        self._consumer.close()

    async def send(self, call):
        id, body = secrets.token_hex(8), call.body
        if isinstance(body, bytes):
            body = {"base64": b64encode(body).decode()}
        event = {"v": 1, "id": id, "caller": _CALLER, "tenant": _TENANT, "url": call.url}
        event |= call.options | ({"body": body} if body else {})
        self._producer.produce(self._requests, orjson.dumps(event))
        while True:
            reply = orjson.loads(self._consumer.poll(timeout=30).value())
            if reply.get("id") == id and reply["status"] != "part":
                assert reply["status"] == "ok", reply
                return


async def _rows(ways, provider, conversation, seed, rounds):
    took = defaultdict(partial(defaultdict, list))
    for number in range(rounds):
        for way, send in ways.items():
            for name, call in _calls(f"{seed}-{number}-{way}", conversation).items():
                calls, began = (await provider.stats())["calls"], time.perf_counter()
                await send(call)
                took[name][way].append(1000 * (time.perf_counter() - began))
                assert (await provider.stats())["calls"] > calls, f"{name} came from a cache"
    return [
        {"call": name} | {f"{way} ms": round(statistics.median(ms), 2) for way, ms in times.items()}
        for name, times in took.items()
    ]


async def run(kafka, folder, seed, scale=1):
    async with rig.simulated(folder, dimensions=1536) as provider:
        routes = {
            "main": {"base_url": f"{provider.url}/v1", "economy": "flex"},
            "claude": {"kind": "anthropic", "base_url": provider.url},
        }
        tenants = {name[-1].lower(): {"api_key_env": name} for name in _KEYS}
        with mock.patch.dict(os.environ, _KEYS):
            async with Cluster(
                kafka, provider.url, folder, processes=True, routes=routes, tenants=tenants
            ) as cluster:
                key = {"authorization": f"Bearer {_KEY}"}
                conversation = (await cluster.post("/v1/conversations", {}, key)).json["id"]
                with closing(_Kafka(cluster)) as events:
                    ways = {
                        "direct": partial(_by_http, cluster.http, provider.url),
                        "HTTP": partial(_by_http, cluster.http, cluster.url),
                        "client": partial(_by_client, await cluster.client(_TENANT)),
                        "Kafka": events.send,
                    }
                    rounds = max(3, int(_ROUNDS * scale))
                    return await _rows(ways, provider, conversation, seed, rounds)
