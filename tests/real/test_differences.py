"""The comparison of `tests/differential`, with a real model server and with the JavaScript SDK."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.differential.rig import Seen, both_sides, python_sdk, request_id_in
from tests.differential.scripted import assert_no_differences, routes_to
from tests.real.conftest import CACHE, CHAT_MODEL, EMBEDDING_MODEL
from tests.rigs.cluster import CHAT, chat

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

PACKAGES = "openai@7.83.0", "zod@3.25.76"
FOLDER = CACHE / "-".join(PACKAGES)
# These differ between any two calls.
PASSING = {"id", "created", "timings", "created_at", "completed_at", "item_id"}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
OPTIONS = [
    {"stream": True},
    {"stop": ["."]},
    {"logprobs": True},
    {"min_p": 0.2, "flux": [1, None]},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": COUNT}}},
    {"response_format": {"type": "flux"}},
    {"tools": [{"type": "function", "function": {"name": "f", "parameters": COUNT}}]},
    {"grammar": 'root ::= "😀" [a-z]'},
    {"messages": "not a list"},
]


@asynccontextmanager
async def javascript_sdk(url):
    if not (FOLDER / "node_modules" / "zod").exists():
        install = "npm", "install", "--ignore-scripts", "--silent", "--prefix", FOLDER
        await asyncio.to_thread(subprocess.run, [*install, *PACKAGES], check=True)
    script = shutil.copy(Path(__file__).with_name("ask.mjs"), FOLDER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": sys.__stderr__}
    node = await asyncio.create_subprocess_exec("node", script, url, limit=2**24, **pipes)

    async def ask(url, body, **how):
        node.stdin.write(json.dumps({"url": url, "body": body} | how).encode() + b"\n")
        seen = json.loads(await node.stdout.readline())
        return Seen(seen["status"], seen["content"], request_id_in(seen["headers"]))

    try:
        yield SimpleNamespace(ask=ask)
    finally:
        node.stdin.close()
        await node.wait()


def lasting(value):
    if isinstance(value, dict):
        return {name: lasting(each) for name, each in value.items() if name not in PASSING}
    return [lasting(each) for each in value] if isinstance(value, list | tuple) else value


async def assert_same(sides, url, body, **how):
    direct, through = [await side.ask(url, body, **how) for side in sides]
    assert lasting(through) == lasting(direct), f"{body} {direct} {through}"
    return through


@pytest.mark.parametrize("client", [python_sdk, javascript_sdk])
async def test_generated_requests_to_llama_cpp(kafka, chat_server, tmp_path, client):
    statuses = set()
    # This server can answer JSON mode with prose, which is the allowed difference `contract`.
    route = {"on_violation": "pass"}
    async with both_sides(kafka, chat_server, tmp_path, client=client, route=route) as sides:
        for seed in range(40):
            chance = Random(seed)
            body = chat(f"Count to {seed}.", model=CHAT_MODEL, max_tokens=chance.choice([1, 8, 24]))
            for option in chance.sample(OPTIONS, chance.randint(0, 2)):
                body |= option
            statuses.add((await assert_same(sides, CHAT, body, stream="stream" in body)).status)
    assert statuses >= {200, 400}


async def test_llama_cpps_own_embedding_options(kafka, embedding_server, tmp_path):
    async with both_sides(kafka, embedding_server, tmp_path) as sides:
        for own in ({"embd_normalize": -1}, {"embd_normalize": 0, "encoding_format": "base64"}):
            body = {"model": EMBEDDING_MODEL, "input": ["Berlin", "It is big."]} | own
            assert (await assert_same(sides, "/v1/embeddings", body)).status == 200


async def test_zod_with_llama_cpp(kafka, chat_server, tmp_path):
    body = chat("Name the capital of France.", model=CHAT_MODEL, max_tokens=80)
    async with both_sides(kafka, chat_server, tmp_path, client=javascript_sdk) as sides:
        seen = await assert_same(sides, CHAT, body, zod="format")
    assert seen.content[0]["choices"][0]["message"]["parsed"]["city"] in ("Rome", "Paris")


@pytest.mark.parametrize("zod", ["format", "tool"])
async def test_a_null_that_zod_allows(kafka, provider, tmp_path, zod):
    async def hook(*_):
        text = '{"city": "Rome", "nickname": null}'
        call = {"id": "c", "type": "function", "function": {"name": "visit", "arguments": text}}
        message = {"content": text} if zod == "format" else {"content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    provider.hook = hook
    async with both_sides(kafka, provider.url, tmp_path, client=javascript_sdk) as sides:
        assert (await assert_same(sides, CHAT, chat("Where?"), zod=zod)).status == 200
    assert provider.stats.calls == 2


async def test_generated_behaviours_with_the_javascript_sdk(kafka, provider, tmp_path):
    settings = {"client": javascript_sdk, "routes": routes_to(provider)}
    async with both_sides(kafka, provider.url, tmp_path, **settings) as sides:
        await assert_no_differences(provider, sides, range(10_000, 10_400))
