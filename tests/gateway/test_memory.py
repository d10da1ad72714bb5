"""`gateway.memory_mb` bounds the process, whatever callers send and however they read."""

import asyncio
import hashlib
import json
import socket
from array import array
from base64 import b64encode
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from carpool.workflows.simulator import answer_body, stream_frames
from tests.gateway.helpers import answer_with, stream_with
from tests.rigs.cluster import CHAT, chat, eventually
from tests.rigs.memory import linux_only, peak_mb
from tests.rigs.webhooks import SECRET, hook

pytestmark = linux_only

MIB = 2**20
MEMORY_MB = 160


@pytest.fixture
def start(carpool):
    async def start(settings=(), **gateway):
        gateway = {"memory_mb": MEMORY_MB} | gateway
        cluster = await carpool(gateways=0, gateway=gateway, **dict(settings))
        await cluster.add_gateway(process=True)
        return cluster

    return start


def answer_at_length(provider, mib, stream):
    """Returns the hash of what each prompt was answered with."""
    sent = {}

    def whole(call):
        body = json.dumps(answer_body(call) | {"padding": "x" * mib * MIB}).encode()
        sent[call.body["messages"][0]["content"]] = hashlib.sha256(body).digest()
        return web.Response(body=body, content_type="application/json")

    def frames(call):
        first, *rest = stream_frames(call)
        padded = b'data: {"choices":[],"padding":"%b"}\n\n' % (b"x" * 2**16)
        made = [first, *[padded] * (16 * mib), *rest]
        sent[call.body["messages"][0]["content"]] = hashlib.sha256(b"".join(made)).digest()
        return made

    if stream:
        stream_with(provider, frames)
    else:
        answer_with(provider, whole)
    return sent


async def ask_and_stall(stack, cluster, body):
    """A socket from which only the start of the response has been read."""
    loop, address, data = asyncio.get_running_loop(), urlsplit(cluster.url), json.dumps(body)
    caller = stack.enter_context(socket.socket())
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    caller.setblocking(False)
    await loop.sock_connect(caller, (address.hostname, address.port))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    await loop.sock_sendall(caller, (head + data).encode())
    assert await loop.sock_recv(caller, 12) == b"HTTP/1.1 200"
    return caller


async def hash_of_answer(cluster, body):
    hashed = hashlib.sha256()
    async with cluster.http.post(cluster.url + CHAT, json=body) as response:
        async for chunk in response.content.iter_any():
            hashed.update(chunk)
    return hashed.digest()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("callers", "answers", "mib"),
    [
        (12, 12, 8),
        pytest.param(50, 50, 20, marks=pytest.mark.long),
        pytest.param(50, 1, 20, marks=pytest.mark.long),
    ],
)
async def test_callers_who_never_read(start, provider, stream, callers, answers, mib):
    cluster, sent = await start(), answer_at_length(provider, mib, stream)
    async with AsyncExitStack() as stack:
        bodies = [chat(f"stalled {n % answers}", stream=stream) for n in range(callers)]
        await asyncio.gather(*(ask_and_stall(stack, cluster, body) for body in bodies))
        prompts = ["stalled 0", "reader 1", "reader 2", "reader 2"]
        read = [hash_of_answer(cluster, chat(each, stream=stream)) for each in prompts]

        assert await asyncio.gather(*read) == [sent[each] for each in prompts]
        assert peak_mb(cluster.gateways[0]) < MEMORY_MB


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_stalled_reader_is_cut_off(carpool, provider, stream):
    cluster = await carpool(gateway={"body_timeout_s": 0.3})
    answer_at_length(provider, 10, stream)

    async def pressure():
        metrics = (await cluster.get("/metrics")).body.decode().splitlines()
        (line,) = [
            each for each in metrics if each.startswith('carpool_memory_pressure{part="gate')
        ]
        return float(line.split()[-1])

    async def freed():
        return await pressure() == 0

    async with AsyncExitStack() as stack:
        caller = await ask_and_stall(stack, cluster, chat("stalled", stream=stream))
        await eventually(freed, 20)
        received = 0
        while chunk := await asyncio.get_running_loop().sock_recv(caller, MIB):
            received += len(chunk)
    assert received < 10 * MIB


async def test_floods_of_tiny_values(start, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    own = hook(scheme="token", header="x-token") | {"secret_env": "HOOK_SECRET"}
    cluster = await start({"webhooks": {"w": own}})
    floats = b'{"model":"sim-chat","messages":[%b1]}' % (b"1e20," * (31 * MIB // 5))
    arrays = b"[%b[]]" % (b"[]," * 10_000_000)

    assert (await cluster.post(CHAT, floats)).status == 413
    assert (await cluster.post("/webhooks/w", arrays, {"x-token": SECRET})).status == 413
    assert peak_mb(cluster.gateways[0]) < MEMORY_MB


async def test_thousands_of_wide_vectors_as_floats(start, provider):
    cluster, count = await start(), 2048
    vector = array("f", (1 / n for n in range(1, 3073)))

    def embed(call):
        row = {"embedding": b64encode(vector).decode()}
        return web.json_response({"data": [row] * len(call.body["input"])})

    answer_with(provider, embed)
    body = {"model": "sim-embed", "input": [f"text {n}" for n in range(count)]}
    got = await cluster.post("/v1/embeddings", body)

    assert (got.status, got.body.count(b'"index"')) == (200, count)
    last = json.JSONDecoder().raw_decode(got.body[got.body.rindex(b'{"object"') :].decode())[0]
    assert (last["index"], last["embedding"]) == (count - 1, vector.tolist())
    assert peak_mb(cluster.gateways[0]) < MEMORY_MB
