"""Bad requests get a quick, clear refusal, and the largest good ones get through."""

import asyncio
import gzip
import json
import os
import tracemalloc
import zlib
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import openai
import pytest
import pytest_asyncio
from aiohttp import web

from carpool.gateway.calls import Calls
from carpool.schemas.events.public import MAX_BODY_BYTES
from carpool.workflows.simulator import Simulator, answer_body, answer_for
from tests.gateway.helpers import answer_with, finished, hold, openai_sdk, waiters
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")

GZIP = {"content-encoding": "gzip"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(kafka, tmp_path_factory):
    """With no keys, and a gateway that has little memory."""
    async with Simulator() as sim:
        folder = tmp_path_factory.mktemp("carpool")
        async with Cluster(kafka, sim.url, folder, gateway={"memory_mb": 8}) as cluster:
            cluster.configure(gateway={"body_timeout_s": 0.3})
            await cluster.add_gateway()
            yield cluster, sim


@asynccontextmanager
async def sending(cluster, head, gateway=0, start=f"POST {CHAT}"):
    """A request whose body is up to the test."""
    address = urlsplit(cluster.gateways[gateway].url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(f"{start} HTTP/1.1\r\nhost: localhost\r\n{head}\r\n\r\n".encode("latin-1"))
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def status_from(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


def nested(depth):
    return b'{"model":"sim-chat","messages":[],"deep":%b}' % (b"[" * depth + b"]" * depth)


BAD_BODIES = {
    "empty": (b"", "JSON"),
    "cut": (b'{"model":"sim-chat"', "JSON"),
    "two": (b"{}{}", "JSON"),
    "array": (b"[]", "object"),
    "latin-1": (b'{"model":"\xe9"}', "UTF-8"),
    "surrogate": (b'{"model":"\\ud800"}', "JSON"),
    "nan": (b'{"model":"sim-chat","temperature":NaN}', "JSON"),
    "no-model": (b'{"model":7}', "model"),
    "deep": (nested(200), "nested"),
    "deeper": (nested(200_000), "nested"),
}


@pytest.mark.parametrize("name", BAD_BODIES)
async def test_a_bad_body_is_refused_with_its_cause(cluster, sim, name):
    body, cause = BAD_BODIES[name]
    got = await cluster.post(CHAT, body)

    assert got.status == 400
    assert cause in got.json["error"]["message"]
    assert got.headers["x-should-retry"] == "false"
    for path in ("/model", "/v1/embeddings"):
        assert (await cluster.post(path, body)).status == 400
    assert not sim.calls


@pytest.mark.parametrize(
    ("header", "value"),
    [
        *(("x-carpool-timeout-s", value) for value in ("soon", "-1", "nan", "inf", "1e9")),
        ("x-carpool-deadline", "2030-01-01T00:00:00"),
        ("x-carpool-priority", "10"),
        ("x-carpool-priority", "9" * 400),
        ("x-carpool-share", "maybe"),
        ("x-carpool-workload", "none"),
        ("x-carpool-shared", "always"),
        ("idempotency-key", "k" * 300),
        ("openai-beta", "é"),
    ],
    ids=lambda value: value[:24],
)
async def test_a_bad_header_is_refused_by_name(cluster, header, value):
    got = await cluster.post(CHAT, chat("a"), {header: value})

    assert got.status == 400
    assert any(word in got.json["error"]["message"] for word in (*header.split("-"), "deadline"))


@pytest.mark.parametrize(
    "path", ["/v1/jobs/", "/v1/jobs/%ff%00", "/v1/jobs/\xff", "/v1/models/\xff"]
)
async def test_an_odd_path_is_refused(cluster, path):
    async with sending(cluster, "accept: */*", start=f"GET {path}") as (reader, _):
        assert await status_from(reader) in (400, 404)


@pytest.mark.parametrize("expect", ["", "\r\nexpect: 100-continue"])
async def test_an_oversized_body_is_refused_before_it_is_sent(cluster, expect):
    async with sending(cluster, f"content-length: {MAX_BODY_BYTES + 1}{expect}") as (reader, _):
        assert await status_from(reader) == 413


async def test_a_body_of_unknown_size_is_refused_at_the_limit(cluster):
    async with sending(cluster, "transfer-encoding: chunked") as (reader, writer):
        writer.write(b"%x\r\n%b" % (2**40, b" " * (MAX_BODY_BYTES + 1)))
        assert await status_from(reader) == 413


async def test_curl_is_told_to_continue(cluster, prompt):
    body = json.dumps(chat(prompt)).encode()
    head = f"content-length: {len(body)}\r\nexpect: 100-continue"
    async with sending(cluster, head) as (reader, writer):
        assert await status_from(reader) == 100
        writer.write(body)
        assert await status_from(reader) == 200


async def test_a_slow_body_times_out(cluster):
    async with sending(cluster, "content-length: 100", gateway=1) as (reader, writer):
        writer.write(b"{")
        assert await status_from(reader) == 408


async def test_slow_senders_hold_only_what_they_have_sent(cluster, prompt):
    head = f"content-length: {MAX_BODY_BYTES}\r\nexpect: 100-continue"
    async with sending(cluster, head) as (first, _), sending(cluster, head) as (second, _):
        assert await status_from(first) == await status_from(second) == 100
        assert (await cluster.post(CHAT, chat(prompt))).status == 200


async def test_compressed_bodies(cluster, sim, prompt):
    async def post(body, encoding):
        return (await cluster.post(CHAT, body, {"content-encoding": encoding})).status

    body = json.dumps(chat(prompt)).encode()
    assert await post(gzip.compress(body), "gzip") == 200
    assert await post(zlib.compress(body), "deflate") == 200
    assert await post(gzip.compress(body)[:30], "gzip") == 400
    assert await post(body, "gzip") == await post(body, "br") == 400
    assert [call.raw for call in sim.calls] == [body]


async def peak_bytes(work):
    tracemalloc.start()
    try:
        return await work, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def test_a_compressed_bomb_is_not_inflated(cluster):
    packer = zlib.compressobj(wbits=31)
    start, more = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "ab")
    got, peak = await peak_bytes(cluster.post(CHAT, start + more * 1000, GZIP))

    assert got.status == 413
    assert peak < 3 * MAX_BODY_BYTES


async def test_millions_of_tiny_values_are_not_parsed(cluster):
    body = b'{"model":"sim-chat","messages":[%b[]]}' % (b"[]," * 10_000_000)
    assert (await cluster.post(CHAT, gzip.compress(body, 1), GZIP)).status == 413


async def test_the_gateway_sheds_at_its_memory_limit_and_recovers(cluster, sim, prompt):
    release, large = hold(sim), chat(prompt, padding="x" * 2**20)
    admitted = asyncio.create_task(cluster.post(CHAT, large))
    await sim.wait_for_calls(1)
    shed = await cluster.post(CHAT, large)
    small = asyncio.create_task(cluster.post(CHAT, chat(prompt)))
    await sim.wait_for_calls(2)
    release.set()

    assert (shed.status, shed.headers["x-should-retry"]) == (503, "true")
    assert int(shed.headers["retry-after"]) >= 1
    assert (await admitted).status == (await small).status == 200
    assert (await cluster.post(CHAT, large)).status == 200


async def test_a_fault_in_the_gateway_is_answered_in_the_dialect(cluster, monkeypatch):
    monkeypatch.setattr(Calls, "_admit", None)
    got = await cluster.post(CHAT, chat("a"))
    assert (got.status, got.json["error"]["code"]) == (500, "internal")


def filled(body, size):
    """The body at exactly this size, with text that does not compress."""
    start = json.dumps(body | {"padding": "é"}, ensure_ascii=False).encode()[:-2]
    return start + os.urandom(size // 2).hex().encode()[: size - len(start) - 2] + b'"}'


def answer_of(sim, size):
    sent = []

    def make(call):
        sent.append(filled(answer_body(call), size))
        return web.Response(body=sent[-1], content_type="application/json")

    answer_with(sim, make)
    return sent


@pytest.mark.parametrize("as_job", [False, True])
async def test_a_body_and_an_answer_of_32_mib(cluster, sim, prompt, as_job):
    body, answers = filled(chat(prompt), MAX_BODY_BYTES), answer_of(sim, MAX_BODY_BYTES)
    got = await cluster.post(CHAT, body, {"prefer": "respond-async"} if as_job else {})
    got = await finished(cluster, got) if as_job else got

    # Compared apart from the assertion, whose report would quote them.
    intact = [call.raw for call in sim.calls] == [body], [got.body] == answers
    assert (got.status, intact) == (200, (True, True))


async def test_one_byte_more_is_refused(cluster, sim, prompt):
    create = openai_sdk(cluster).chat.completions.create
    with pytest.raises(openai.APIStatusError, match=r"413.*32 MiB"):
        await create(**chat("x" * MAX_BODY_BYTES))
    answer_of(sim, MAX_BODY_BYTES + 1)
    got = await cluster.post(CHAT, chat(prompt))

    assert (got.status, got.json["error"]["code"]) == (502, "bad_answer")
    assert len(sim.calls) == 1


async def test_duplicates_share_one_copy_of_a_large_answer(cluster, sim, prompt):
    async def size_of_answer():
        async with cluster.http.post(cluster.url + CHAT, json=chat(prompt)) as response:
            return sum([len(chunk) async for chunk in response.content.iter_any()])

    async def hook(call, request):
        await eventually(lambda: waiters(cluster) == count)
        return web.Response(body=filled(answer_body(call), size))

    sim.hook, count, size = hook, 40, 2**23
    sizes, peak = await peak_bytes(asyncio.gather(*(size_of_answer() for _ in range(count))))

    assert sizes == [size] * count
    assert peak < count * size / 2


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.example", "origin": "http://localhost.example"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"origin": "null"}, 403),
    ],
)
async def test_without_keys_foreign_pages_are_refused(cluster, headers, status):
    got = await cluster.post(CHAT, chat("local"), headers)

    assert got.status == (await cluster.get("/v1/models", headers)).status == status
    assert status == 403 or said(got.json) == answer_for("local")
