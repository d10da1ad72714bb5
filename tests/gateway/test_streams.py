"""Shared live streams: late joiners, slow readers, and the ways in which a stream can end."""

import asyncio
import json

import aiohttp
import openai
import pytest
from google import genai
from google.genai.errors import APIError as GeminiError

from carpool.workflows.simulator import (
    answer_for,
    drop_connection,
    error_for,
    send_frames,
    stream_frames,
)
from tests.gateway.conftest import ACME, KEYS
from tests.gateway.helpers import (
    FLASH,
    gemini_sdk,
    hold_after,
    openai_sdk,
    stream_with,
    text_of,
    waiters,
)
from tests.rigs.cluster import CHAT, chat, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


def open_chat(cluster, prompt, gateway=0, **headers):
    sdk = openai_sdk(cluster, gateway, default_headers=headers)
    return sdk.chat.completions.create(**chat(prompt), stream=True)


def open_keyed(cluster, prompt):
    return open_chat(cluster, prompt, **{"idempotency-key": prompt})


def open_responses(cluster, prompt):
    create = openai_sdk(cluster).responses.create
    return create(model="sim-chat", input=prompt, temperature=0, stream=True)


def open_gemini(cluster, prompt):
    generate = gemini_sdk(cluster).models.generate_content_stream
    return generate(model=FLASH, contents=prompt, config={"temperature": 0})


async def take(stream, count):
    return [await anext(stream) for _ in range(count)]


def open_raw(cluster, prompt, gateway=0):
    url = cluster.gateways[gateway % 2].url + CHAT
    return cluster.http.post(url, json=chat(prompt, stream=True), headers=ACME)


async def test_a_late_joiner_first_gets_what_it_missed(cluster, sim, prompt):
    release = hold_after(sim, 2)
    first = await open_chat(cluster, prompt)
    early = await take(first, 2)
    second = await open_chat(cluster, prompt, gateway=1)
    missed = await take(second, 2)
    release.set()
    rests = [[chunk async for chunk in stream] for stream in (first, second)]

    assert early + rests[0] == missed + rests[1]
    assert text_of(missed + rests[1]) == answer_for(prompt)
    assert [s.response.headers["x-carpool-served"] for s in (first, second)] == ["called", "joined"]
    assert len(sim.calls) == 1


async def test_200_streams_on_two_gateways_make_one_call_with_the_cache_off(cluster, sim, prompt):
    async def join(gateway):
        url, headers = cluster.gateways[gateway % 2].url, ACME | {"x-carpool-cache-ttl-s": "0"}
        return await cluster.http.post(url + CHAT, json=chat(prompt, stream=True), headers=headers)

    release = hold_after(sim, 2)
    streams = await asyncio.gather(*map(join, range(150)))
    streams += await asyncio.gather(*map(join, range(50)))
    release.set()

    (call,) = sim.calls
    assert [await each.read() for each in streams] == [b"".join(stream_frames(call))] * 200
    await (await join(0)).read()
    assert len(sim.calls) == 2


async def test_a_finished_stream_is_replayed_from_the_cache(cluster, sim, prompt):
    got = [await cluster.post(CHAT, chat(prompt, stream=True), ACME, n) for n in range(3)]

    (call,) = sim.calls
    assert [each.body for each in got] == [b"".join(stream_frames(call))] * 3
    assert [each.headers["x-carpool-served"] for each in got] == ["called", "cached", "cached"]
    assert {each.headers["content-type"] for each in got} == {"text/event-stream"}


def long_frames(call):
    """More than the buffers between the gateway and a reader can hold."""
    frames = stream_frames(call)
    padding = b'data: {"choices":[],"padding":"%b"}\n\n' % ("é" * 50_000).encode()
    return [frames[0], *[padding] * 120, *frames[1:]]


async def test_a_stalled_and_a_departed_reader_hold_up_nobody(cluster, sim, prompt):
    release = hold_after(sim, 1, long_frames)
    departed, stalled, brisk = [await open_raw(cluster, prompt) for _ in range(3)]
    departed.close()
    await eventually(lambda: waiters(cluster) == 2)
    release.set()

    whole = b"".join(long_frames(*sim.calls))
    assert await brisk.read() == whole
    assert await stalled.read() == whole
    replayed = await open_raw(cluster, prompt, gateway=1)
    assert replayed.headers["x-carpool-served"] == "cached"
    assert await replayed.read() == whole


@pytest.mark.parametrize("frames", [0, 2])
async def test_the_call_is_cancelled_when_the_last_reader_leaves(cluster, sim, prompt, frames):
    hold_after(sim, frames)
    body = chat(prompt, stream=True)
    readers = [asyncio.create_task(cluster.post(CHAT, body, ACME, n)) for n in range(2)]
    await eventually(lambda: waiters(cluster) == 2 and sim.calls)
    readers[0].cancel()
    await eventually(lambda: waiters(cluster) == 1)
    assert not sim.calls[0].hung_up
    readers[1].cancel()

    await eventually(lambda: sim.calls[0].hung_up)
    sim.hook = None
    assert text_of([chunk async for chunk in await open_chat(cluster, prompt)]) == answer_for(
        prompt
    )


ENDINGS = {
    "closes": b"",
    "says-done": b"data: [DONE]\n\n",
    "half-event": b'data: {"choices":[{"ind',
    "error-event": b'data: {"error":{"code":500,"message":"Out of memory."}}\n\n',
    "bare-error": b'{\n "error": {\n  "code": 503,\n  "message": "Busy."\n }\n}\n',
    "reset": None,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("begin", [open_chat, open_keyed, open_responses, open_gemini])
async def test_a_broken_stream_raises_in_every_sdk(cluster, sim, prompt, begin, ending):
    async def hook(call, request):
        response = await send_frames(call, request, stream_frames(call)[:2])
        await sim.release.wait()
        if ENDINGS[ending] is None:
            return drop_connection(request)
        await response.write(ENDINGS[ending])
        return response

    sim.hook = hook
    streams = [await begin(cluster, prompt) for _ in range(2)]
    for stream in streams:
        await take(stream, 2)
    sim.release.set()

    for stream in streams:
        with pytest.raises((openai.APIError, GeminiError)) as raised:
            await anext(stream)
        assert not isinstance(raised.value, openai.APIConnectionError)
    assert len(sim.calls) == 1
    sim.hook = None
    assert len([chunk async for chunk in await begin(cluster, prompt)]) >= 4
    assert len(sim.calls) == 2


async def test_the_blocking_gemini_sdk_raises_too(cluster, sim, prompt):
    release = hold_after(sim, 1, lambda call: stream_frames(call)[:1])
    with genai.Client(api_key=KEYS["acme"], http_options={"base_url": cluster.url}) as sdk:
        stream = sdk.models.generate_content_stream(model=FLASH, contents=prompt)
        assert (await asyncio.to_thread(next, stream)).text == sim.calls[0].pieces()[0]
        release.set()
        with pytest.raises(GeminiError, match="502 UNAVAILABLE"):
            await asyncio.to_thread(list, stream)


async def test_a_failed_response_ends_in_the_providers_own_event(cluster, sim, prompt):
    error = {"code": "server_error", "message": "Oops."}
    failed = {"type": "response.failed", "response": {"status": "failed", "error": error}}
    ending = b"data: %b\n\n" % json.dumps(failed).encode()
    release = hold_after(sim, 2, lambda call: [*stream_frames(call)[:2], ending])
    await take(stream := await open_responses(cluster, prompt), 2)
    release.set()

    (last,) = [event async for event in stream]
    assert (last.type, last.response.error.message) == ("response.failed", "Oops.")


async def test_a_reader_that_ignores_the_error_event_still_sees_a_failure(cluster, sim, prompt):
    release = hold_after(sim, 2, lambda call: stream_frames(call)[:2])
    response = await open_raw(cluster, prompt)
    release.set()

    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_a_stream_that_fails_before_its_first_event_is_retried_unseen(cluster, sim, prompt):
    async def hook(call, request):
        return error_for(call, 503) if call.number == 1 else None

    sim.hook = hook
    got = await cluster.post(CHAT, chat(prompt, stream=True), ACME)

    assert got.body == b"".join(stream_frames(sim.calls[1]))


async def test_a_deadline_ends_a_stream_with_an_error(cluster, sim, prompt):
    hold_after(sim, 2)
    async with await open_chat(cluster, prompt):
        with pytest.raises(openai.APIError, match="deadline"):
            await take(await open_chat(cluster, prompt, **{"x-carpool-timeout-s": "0.5"}), 3)


async def test_an_sdks_read_timeout_is_no_deadline_for_a_stream(cluster, sim, prompt):
    release = hold_after(sim, 2)
    stream = await open_chat(cluster, prompt, **{"x-stainless-read-timeout": "0.001"})
    chunks = await take(stream, 2)
    release.set()

    assert text_of(chunks + [chunk async for chunk in stream]) == answer_for(prompt)


async def test_an_event_of_megabytes_stays_one_item_of_geminis_array(cluster, sim, prompt):
    image = {"candidates": [{"content": {"parts": [{"inlineData": {"data": "A" * 4_000_000}}]}}]}
    first = b"data: %b\r\n\r\n" % json.dumps(image).encode()
    stream_with(sim, lambda call: [first, *stream_frames(call)])
    path = f"/v1/models/{FLASH}:streamGenerateContent"
    got = await cluster.post(path, {"contents": [{"parts": [{"text": prompt}]}]}, ACME)

    assert got.json == [image, *(json.loads(frame[6:]) for frame in stream_frames(sim.calls[0]))]
