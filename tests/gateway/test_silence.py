"""A caller that would wait for the provider waits for Carpool too."""

import asyncio
import json
import socket

import openai
import pytest
from aiohttp import web

from carpool.dispatch.provider.http import Http
from carpool.workflows.simulator import answer_for
from tests.gateway.helpers import FLASH, answer_with, closed_with, hold, hold_after, text_of
from tests.rigs.cluster import CHAT, chat, eventually


def impatient_sdk(cluster):
    options = {"api_key": "none", "timeout": 3, "max_retries": 0}
    return closed_with(cluster, openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", **options))


@pytest.mark.parametrize("frames_before", [0, 2])
async def test_a_silence_longer_than_the_sdks_timeout_is_bridged(carpool, provider, frames_before):
    cluster, release = await carpool(), hold_after(provider, frames_before)
    asyncio.get_running_loop().call_later(4, release.set)

    stream = await impatient_sdk(cluster).chat.completions.create(**chat("Why?", stream=True))

    assert text_of([chunk async for chunk in stream]) == answer_for("Why?")
    assert provider.stats.calls == 1


async def test_a_queued_stream_gets_headers_and_keep_alives(carpool, provider):
    cluster, release = await carpool(route={"max_concurrency": 1}), hold(provider)
    ahead = asyncio.create_task(cluster.post(CHAT, chat("Ahead")))
    await eventually(lambda: provider.calls)

    async with cluster.http.post(cluster.url + CHAT, json=chat("Behind", stream=True)) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        assert await response.content.readline() == b": keep-alive\n"
        assert len(provider.calls) == 1
        release.set()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    await ahead


async def test_keep_alives_leave_an_array_valid(carpool, provider):
    cluster = await carpool(route={"kind": "gemini", "base_url": provider.url})
    release, body = hold(provider), {"contents": [{"parts": [{"text": "Why?"}]}]}
    url = f"{cluster.url}/v1beta/models/{FLASH}:streamGenerateContent"

    async with cluster.http.post(url, json=body, headers={"x-server-timeout": "1"}) as response:
        release.set()
        events = json.loads(await response.read())

    said = "".join(part["text"] for e in events for part in e["candidates"][0]["content"]["parts"])
    assert said.startswith(answer_for("Why?"))


async def test_a_refusal_after_a_keep_alive_is_an_error_event(carpool, provider):
    async def refuse(*_):
        await release.wait()
        return web.json_response({"error": {"message": "Too long"}}, status=400)

    cluster, release, provider.hook = await carpool(), asyncio.Event(), refuse
    stream = await impatient_sdk(cluster).chat.completions.create(**chat("Why?", stream=True))
    release.set()

    with pytest.raises(openai.APIError, match="Too long"):
        [chunk async for chunk in stream]


async def test_connections_to_providers_use_tcp_keep_alive(provider):
    http, release = Http(), hold_after(provider, 1)
    body = json.dumps(chat("Why?", stream=True)).encode()
    async with http.open(provider.url + CHAT, {}, body, connect_s=10, read_s=10) as response:
        connection = response._connection.transport.get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        release.set()
    await http.close()


async def test_a_whole_answer_to_a_stream_request_keeps_its_type(carpool, provider):
    cluster, answer = await carpool(), {"choices": [{"message": {"content": "All at once"}}]}
    answer_with(provider, lambda _: web.json_response(answer))
    got = await cluster.post(CHAT, chat("Why?", stream=True))

    assert got.headers["content-type"].startswith("application/json")
    assert got.json == answer
