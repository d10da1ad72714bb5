"""A provider that hangs, drips, resets or sends garbage, over real sockets and real Kafka."""

import asyncio
import json
import resource

import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from carpool.dispatch.provider.http import Http, NotSent, proxy_for
from carpool.workflows.simulator import (
    Simulator,
    answer_body,
    answer_for,
    drop_connection,
    send_frames,
    stream_frames,
)
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said

pytestmark = pytest.mark.asyncio(loop_scope="module")
KEY = "sk-of-the-route"
OK = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(kafka, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUTE_KEY", KEY)
        async with Simulator(models=[]) as provider:
            at = {"base_url": f"{provider.url}/v1", "max_attempts": 2, "api_key_env": "ROUTE_KEY"}
            routes = {
                "silence": at | {"models": ["hangs*"], "read_timeout_s": 0.3},
                "length": at | {"models": ["drips*"], "total_timeout_s": 0.4},
                "main": at,
            }
            folder = tmp_path_factory.mktemp("carpool")
            async with Cluster(kafka, provider.url, folder, routes=routes) as cluster:
                yield cluster, provider


def raw(data):
    async def hook(call, request):
        request.transport.write(data)
        request.transport.close()
        await asyncio.Event().wait()

    return hook


def replying(**fields):
    async def hook(call, request):
        return web.Response(**fields)

    return hook


async def hangs(call, request):
    await asyncio.Event().wait()


async def hangs_midway(call, request):
    request.transport.write(OK + b"Content-Length: 99\r\n\r\n{")
    await asyncio.Event().wait()


async def drips(call, request):
    await (response := web.StreamResponse()).prepare(request)
    while True:
        await response.write(b" ")
        await asyncio.sleep(0.05)


async def resets(call, request):
    return drop_connection(request)


LOST = {
    "hangs": hangs,
    "hangs-midway": hangs_midway,
    "drips": drips,
    "resets": resets,
    "not-http": raw(b"\x00\xff garbage\r\n\r\n"),
    "short-body": raw(OK + b"Content-Length: 99\r\n\r\n{}"),
    "bad-chunk": raw(OK + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n"),
    "bad-gzip": raw(OK + b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\nnope"),
    "huge-header": raw(OK + b"X-Long: " + b"a" * 100_000 + b"\r\n\r\n"),
}
SENSELESS = {
    "html": replying(text="<h1>Welcome</h1>"),
    "empty": replying(),
    "binary": replying(body=b'{"a": "\xff\xfe"}'),
    "no-choices": replying(text='{"choices": []}'),
    "wrong-types": replying(text='{"choices": [7, {"message": 3}], "usage": "x"}'),
    "deep": replying(text="[" * 100_000),
}


@pytest.mark.parametrize("name", LOST)
async def test_the_attempts_end_in_an_error_and_nothing_is_cached(shared, name):
    cluster, provider = shared
    provider.reset()
    provider.hook = LOST[name]
    response = await cluster.post(CHAT, chat("Q", model=name))
    assert (response.status, response.json["error"]["code"]) == (502, "provider_unavailable")
    assert response.headers["x-should-retry"] == "false" and provider.stats.calls <= 2
    await eventually(lambda: not provider.in_flight)
    provider.hook = None

    async def is_answered():  # On a busy machine, even a right answer may meet these timeouts.
        response = await cluster.post(CHAT, chat("Q", model=name))
        return response.status == 200 and said(response.json) == answer_for("Q")

    await eventually(is_answered)


async def test_half_of_a_json_answer_is_tried_again_and_never_passed_on(shared):
    cluster, provider = shared
    provider.reset()
    provider.hook = replying(text='{"choices": [{"mess', content_type="application/json")
    response = await cluster.post(CHAT, chat("Q", model="half"))
    assert (response.status, response.json["error"]["code"]) == (502, "bad_answer")
    assert provider.stats.calls == 2


@pytest.mark.parametrize("name", SENSELESS)
async def test_a_senseless_answer_is_passed_on_once_and_not_cached(shared, name):
    cluster, provider = shared
    provider.reset()
    provider.hook = SENSELESS[name]
    sent = (await provider.hook(None, None)).body or b""
    response = await cluster.post(CHAT, chat("Q", model=name))
    assert (response.status, response.body.decode()) == (200, sent.decode(errors="replace"))
    assert provider.stats.calls == 1
    provider.hook = None
    assert said((await cluster.post(CHAT, chat("Q", model=name))).json) == answer_for("Q")


async def test_one_retry_serves_every_waiter(shared):
    async def hook(call, request):
        return await resets(call, request) if call.number == 1 else None

    cluster, provider = shared
    provider.reset()
    provider.hook = hook
    responses = await asyncio.gather(*(cluster.post(CHAT, chat("Again")) for _ in range(50)))
    assert {each.status for each in responses} == {200} and provider.stats.calls == 2


async def test_a_slow_answer_that_keeps_coming_is_waited_for(shared):
    async def hook(call, request):
        body = json.dumps(answer_body(call)).encode()
        return await send_frames(call, request, [body[n : n + 9] for n in range(0, 999, 9)], 0.001)

    cluster, provider = shared
    provider.hook = hook
    assert said((await cluster.post(CHAT, chat("Slowly"))).json) == answer_for("Slowly")


async def test_a_stream_that_hangs_after_its_first_event_is_not_sent_again(shared):
    async def hook(call, request):
        await send_frames(call, request, stream_frames(call)[:1])
        await asyncio.Event().wait()

    cluster, provider = shared
    provider.reset()
    provider.hook = hook
    event = {"id": "1", "caller": "me", "url": CHAT, "body": chat("Q", model="hangs", stream=True)}
    await cluster.produce(event)

    async def statuses():
        found = [each["status"] for each in await cluster.replies() if each["caller"] == "me"]
        return "error" in found and found

    assert await eventually(statuses) == ["part", "error"]


async def test_an_error_page_is_passed_on_without_the_key(shared):
    cluster, provider = shared
    head = b"HTTP/1.1 400 No\r\nContent-Type: text/\xff\r\n\r\n"
    provider.hook = raw(head + b"\xfe Bad: " + KEY.encode())
    response = await cluster.post(CHAT, chat("Page"))
    assert (response.status, response.body.decode()) == (400, "\ufffd Bad: [redacted]")


async def test_an_answer_of_no_end_is_cut_off(shared):
    async def hook(call, request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(b" " * 2**20)

    cluster, provider = shared
    provider.hook = hook
    assert "too large" in (await cluster.post(CHAT, chat("Endless"))).json["error"]["message"]


async def test_redirects_are_not_followed_and_cookies_not_kept(shared):
    cluster, provider = shared
    provider.reset()
    provider.hook = replying(status=307, headers={"location": CHAT, "set-cookie": "a=b"})
    for prompt in ("One", "Two"):
        assert "redirects" in (await cluster.post(CHAT, chat(prompt))).json["error"]["message"]
    assert [call.headers.get("cookie") for call in provider.calls] == [None, None]


async def test_a_thousand_calls_are_open_at_once():
    async def hook(call, request):
        if provider.stats.calls == 1000:
            everyone.set()
        await everyone.wait()

    async def ask():
        async with http.open(provider.url + CHAT, {}, body, 60, 60) as response:
            return response.status

    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, 4096), most))
    everyone, http, body = asyncio.Event(), Http(), json.dumps(chat("Q")).encode()
    async with Simulator(hook=hook) as provider:
        assert set(await asyncio.gather(*(ask() for _ in range(1000)))) == {200}
        await http.close()


async def test_a_refused_connection_is_known_not_to_have_been_sent():
    async with Simulator() as provider:
        await provider.stop()
        with pytest.raises(NotSent):
            async with (http := Http()).open(provider.url, {}, b"", 5, 5):
                pass
        await http.close()


async def test_proxy_variables_are_honoured(monkeypatch):
    async def proxy(request):
        return web.Response(text=f"{request.raw_path} {request.headers['proxy-authorization']}")

    async with RawTestServer(proxy) as server:
        monkeypatch.setenv("http_proxy", f"me:pw@127.0.0.1:{server.port}")
        monkeypatch.setenv("no_proxy", ".inside.test")
        assert proxy_for(URL("http://a.inside.test/")) is None
        assert proxy_for(URL("http://localhost:11434/")) is None
        url = "http://provider.test/v1"
        assert proxy_for(URL(url)).port == server.port
        async with (http := Http()).open(url, {}, b"", 5, 5) as response:
            assert await response.read(99) == b"http://provider.test/v1 Basic bWU6cHc="
        await http.close()
