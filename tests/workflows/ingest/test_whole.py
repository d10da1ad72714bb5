"""Embeddings requests that must not be split, and providers whose base64 is no use."""

import asyncio
import base64
import json
import struct

import pytest
from aiohttp import web

from carpool.client.errors import CarpoolError
from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import Cluster, chat, eventually
from tests.workflows.ingest.rig import (
    EMBEDDINGS,
    command,
    corpus,
    expected,
    gemini,
    jsonl,
    on_the_shared_loop,
    texts,
    vectors_for,
    write_jsonl,
)

pytestmark = on_the_shared_loop
NEVER = {"x-carpool-share": "never"}


def answer_to(body):
    """Integers that depend on the whole list, beside a field that Carpool does not know."""
    rows = [{"index": n, "embedding": [n, -128, 127]} for n in range(len(body["input"]))]
    return {"data": rows, "heard": body}


async def echo(call, request):
    return web.json_response(answer_to(json.loads(call.raw)))


@pytest.mark.parametrize("way", ["http", "kafka"])
@pytest.mark.parametrize(
    "fields", [{"late_chunking": True}, {"output_dtype": "int8"}, {"encoding_format": "ubinary"}]
)
async def test_an_unknown_option_keeps_each_list_as_given(rig, fields, way):
    berlin, pluto, big = texts(3)
    rig.provider.hook = echo
    for inputs in ([berlin, big], [pluto, big], [big, berlin], [berlin, big]):
        body = {"model": "sim-embed", "input": inputs, **fields}
        assert await rig.ask(EMBEDDINGS, body, way) == answer_to(body)
    assert len(rig.provider.calls) == 3


async def test_objects_go_whole_also_under_a_key_and_in_a_batch(rig, tmp_path):
    rig.provider.hook = echo
    body = {"model": "sim-embed", "input": [{"text": texts(1)[0]}, {"image": "a.png"}]}
    for headers in ({}, {"idempotency-key": "objects"}):
        got = await rig.cluster.post(EMBEDDINGS, body, headers)
        assert got.body == json.dumps(answer_to(body)).encode()
    line = {"custom_id": "a", "url": EMBEDDINGS, "body": body}
    source, out = write_jsonl(tmp_path / "in.jsonl", [line]), tmp_path / "out.jsonl"
    await rig.cluster.cli("batch", source, "--out", out)
    assert jsonl(out)[0]["response"]["body"] == answer_to(body)
    assert len(rig.provider.calls) == 1


@pytest.mark.parametrize(
    "sent", ['{"data": [{"embedding": [1]}]}', '{"vectors": [[1], [2]]}', "[[1], [2]]", "[NaN]"]
)
async def test_an_answer_not_known_to_be_complete_is_passed_on_and_not_cached(rig, sent):
    async def hook(call, request):
        return web.json_response(text=sent)

    rig.provider.hook = hook
    body = {"model": "sim-embed", "input": texts(2), "flux": 1}
    for _ in range(2):
        got = await rig.cluster.post(EMBEDDINGS, body)
        assert (got.status, got.body) == (200, sent.encode())
    assert len(rig.provider.calls) == 2


async def test_share_never_is_neither_split_nor_merged(rig):
    own, client = texts(2), await rig.cluster.client()
    body = {"model": "sim-embed", "input": own}
    await asyncio.gather(*(rig.cluster.post(EMBEDDINGS, body, NEVER) for _ in range(3)))
    assert await client.embed("sim-embed", own, share="never") == vectors_for(own)
    assert [call.inputs for call in rig.provider.calls] == [own] * 4


async def test_a_file_under_share_never_gets_a_call_for_each_row(kafka, tmp_path):
    source, out = corpus(tmp_path, own := texts(3))
    rules = {
        "workloads": {"alone": {"share": "never"}},
        "tenants": {"default": {"workload": "alone"}},
    }
    async with Simulator() as provider:
        async with Cluster(kafka, provider.url, tmp_path, gateways=0, **rules) as cluster:
            ran = await cluster.cli(*command(source, out))
        assert sorted(call.inputs for call in provider.calls) == [[text] for text in own]
    assert jsonl(out) == expected(own), ran.err


async def test_a_route_can_name_an_option_that_allows_splitting(rig):
    a, b, c = texts(3)
    for inputs in ([a, b], [c, b]):
        body = {"model": "named-embed", "input": inputs, "input_type": "query"}
        got = await rig.ask(EMBEDDINGS, body)
        assert [row["embedding"] for row in got["data"]] == vectors_for(inputs)
    assert sorted(rig.sent) == [a, b, c]


async def test_an_unknown_option_inside_a_gemini_item_goes_whole_to_its_own_path(rig):
    async def hook(call, request):
        return web.json_response({"path": request.path, "heard": json.loads(call.raw)})

    rig.provider.hook = hook
    url, batch = gemini(texts(2), embedContentConfig={"lateChunking": True})
    for item in batch["requests"]:
        item["model"] = "models/gemini-embedding-001"
    one = url.replace("batchEmbedContents", "embedContent"), batch["requests"][0]
    for path, body in ((url, batch), one):
        assert await rig.ask(path, body) == {"path": path, "heard": body}


@pytest.mark.parametrize("in_base64", ["refused", "float64", "float32"])
async def test_floats_are_right_whatever_the_provider_makes_of_base64(rig, tmp_path, in_base64):
    # What is learnt holds for one set of options, so each case has its own.
    asked, width = [], {"refused": 5, "float64": 6, "float32": 7}[in_base64]

    async def hook(call, request):
        asked.append(json.loads(call.raw).get("encoding_format"))
        if asked[-1] == "base64" and in_base64 == "refused":
            return web.json_response({"error": {"message": "Use floats"}}, status=400)
        if asked[-1] == "base64" and in_base64 == "float64":
            packed = [struct.pack(f"<{width}d", *each) for each in vectors_for(call.inputs, width)]
            rows = [{"embedding": base64.b64encode(each).decode()} for each in packed]
            return web.json_response({"data": rows})

    rig.provider.hook = hook
    for _ in range(2):
        body = {"model": "sim-embed", "input": texts(1), "dimensions": width}
        await rig.ask(EMBEDDINGS, body | {"encoding_format": "float"})
    assert asked == [None, None]

    source, out = corpus(tmp_path, own := texts(4))
    ran = await rig.cluster.cli(*command(source, out, "--dimensions", width, "--in-flight", 1))
    assert ran.code == 0, ran.err
    assert [row["embedding"] for row in jsonl(out)] == vectors_for(own, width)
    assert asked.count("base64") == (4 if in_base64 == "float32" else 1)


async def test_batch_takes_other_spellings_of_a_url(rig, tmp_path):
    urls = [
        "/chat/completions",
        "/openai/v1/chat/completions",
        "/openai/deployments/sim-chat/chat/completions?api-version=1",
    ]
    lines = [{"custom_id": url, "url": url, "body": chat("Hello")} for url in urls]
    body = {"model": "sim-embed", "input": texts(2)}
    lines.append({"custom_id": "vectors", "url": "/embeddings", "body": body})
    source, out = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    await rig.cluster.cli("batch", source, "--out", out)
    assert [row["response"]["status_code"] for row in jsonl(out)] == [200] * 4


@pytest.mark.parametrize("padding", [0, 2**21])
async def test_the_client_reads_a_whole_answer_that_is_only_loosely_json(rig, padding):
    answer = {"data": [{"embedding": [float("inf")]}], "padding": "x" * padding}

    async def hook(call, request):
        return web.json_response(answer)

    rig.provider.hook = hook
    client = await rig.cluster.client()
    body = {"model": "sim-embed", "input": texts(1), "flux": 1}
    assert (await client.request(EMBEDDINGS, body)).body == answer


async def test_a_packed_vector_is_never_the_providers_own_text(rig):
    async def hook(call, request):
        return web.json_response(text='{"data": [{"embedding": [NaN]}]}')

    rig.provider.hook = hook
    client, body = await rig.cluster.client(), {"model": "sim-embed", "input": texts(1)}
    with pytest.raises(CarpoolError, match="do not match"):
        await client.request(EMBEDDINGS, body, share="never", packed="base64")


async def test_a_whole_request_is_one_job(rig):
    rig.provider.hook = echo
    client = await rig.cluster.client()
    body = {"model": "sim-embed", "input": texts(2), "flux": 1}
    job = await client.submit(EMBEDDINGS, body)
    assert (await eventually(lambda: client.poll(job))).body == answer_to(body)
    assert len(rig.provider.calls) == 1


@pytest.mark.long
async def test_a_large_whole_answer_under_a_key_is_audited_replayed_and_resent(kafka, tmp_path):
    body = {"model": "sim-embed", "input": texts(2), "flux": 1}
    answer = answer_to(body) | {"padding": "x" * 34 * 2**20}
    sent = json.dumps(answer)

    async def hook(call, request):
        return web.json_response(text=sent)

    async with Simulator() as provider, Cluster(kafka, provider.url, tmp_path) as cluster:
        provider.hook = hook
        for _ in range(2):
            got = await cluster.post(EMBEDDINGS, body, {"idempotency-key": "large"})
            assert (got.status, got.body == sent.encode(), len(provider.calls)) == (200, True, 1)

        async def replayed():
            request_id = got.headers["x-request-id"]
            return (await cluster.cli("replay", "--json", "--id", request_id)).out

        is_the_same = json.loads(await eventually(replayed))["body"] == sent
        assert is_the_same
        ran = await cluster.cli("replay", "--send", "--yes", "--json")
        assert json.loads(ran.out.splitlines()[0])["verdict"] == "same", ran.err
