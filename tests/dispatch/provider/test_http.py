"""One call at a time, to servers that are scripted byte by byte."""

import asyncio
import gzip
import random
import ssl
from contextlib import AsyncExitStack, suppress

import pytest
from aiohttp import connector

from carpool.dispatch.provider.http import Http, Lost, NotSent
from tests.transport.clusters.secured import certificate

HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
LARGE = bytes(32 * 2**20)  # More than the sockets' buffers hold.
SILENCE_S = 0.5


def response(body, status=200, headers=b""):
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


@pytest.fixture
async def serve():
    """`await serve(script)` gives an address. `script` is called with each request's head."""

    async def start(script, tls=None):
        async def connected(reader, writer):
            stack.callback(writer.transport.abort)
            stack.callback(asyncio.current_task().cancel)
            start.connections += 1
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                while True:
                    await script(await reader.readuntil(b"\r\n\r\n"), reader, writer)

        server = await asyncio.start_server(connected, "127.0.0.1", 0, ssl=tls)
        stack.callback(server.close)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    start.connections = 0
    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def call():
    async def make(url, body=None, read_s=SILENCE_S):
        async with asyncio.timeout(30), http.open(url, {}, body, 10, read_s) as got:
            return got.status, await got.read(2**20)

    http = Http()
    yield make
    await http.close()


def saying(*parts):
    async def script(head, reader, writer):
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0.05)

    return script


@pytest.mark.parametrize(
    "parts",
    [(HINTS, HINTS, response(b"Yes")), (HINTS + response(b"Yes"),)],
    ids=["apart", "as one"],
)
async def test_an_interim_response_is_skipped_and_leaves_the_connection_fit(serve, call, parts):
    address = await serve(saying(*parts))
    assert await call(address) == (200, b"Yes")
    await asyncio.sleep(2 * SILENCE_S)
    assert await call(address) == (200, b"Yes")
    assert serve.connections == 1


async def test_silence_after_an_interim_response_is_timed(serve, call):
    with pytest.raises(Lost, match="Timeout"):
        await call(await serve(saying(HINTS)))


async def test_a_change_of_protocol_is_a_final_response(serve, call):
    upgrade = b"HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
    assert await call(await serve(saying(upgrade))) == (101, b"")


async def test_what_an_idle_connection_hears_answers_no_call(serve, call):
    address = await serve(saying(response(b"Yours"), response(b"Stray")))
    assert await call(address) == (200, b"Yours")
    await asyncio.sleep(0.5)
    with pytest.raises(NotSent):
        await call(address)
    assert await call(address) == (200, b"Yours")


@pytest.fixture(params=["plain", "TLS"])
def tls(request, tmp_path, monkeypatch):
    """None, or a server's context that calls trust."""
    if request.param == "plain":
        return None
    pem, context = certificate(tmp_path / "own.pem"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    monkeypatch.setattr(connector, "_SSL_CONTEXT_VERIFIED", ssl.create_default_context(cafile=pem))
    return context


@pytest.mark.parametrize("status", [200, 413])
async def test_an_early_answer_to_an_upload_ends_its_connection(serve, call, tls, status):
    async def script(head, reader, writer):
        is_upload = head.startswith(b"POST")
        writer.write(response(b"Early", status) if is_upload else response(b"Yes"))
        if is_upload:
            await asyncio.Event().wait()

    address = await serve(script, tls)
    assert await call(address, LARGE, read_s=10) == (status, b"Early")
    assert await call(address) == (200, b"Yes")


async def read_slowly(reader):
    """It takes longer than a silence may, but the sockets' buffers are soon emptied at the end."""
    parts = []
    for _ in range(16):
        await asyncio.sleep(0.1)
        parts.append(await reader.readexactly(2**20))
    return b"".join([*parts, await reader.readexactly(len(LARGE) - 16 * 2**20)])


@pytest.mark.parametrize("first", [b"", b"HTTP/1.1 100 Continue\r\n\r\n"])
@pytest.mark.parametrize("answers", [True, False])
async def test_silence_is_timed_from_the_end_of_a_slow_upload(serve, call, tls, first, answers):
    body, arrived_whole = random.randbytes(len(LARGE)), []

    async def script(head, reader, writer):
        writer.write(first)
        arrived_whole.append(await read_slowly(reader) == body)
        writer.write(response(b"Yes") if answers else b"")

    calling = call(await serve(script, tls), body, read_s=1)
    if answers:
        assert await calling == (200, b"Yes")
    else:
        with pytest.raises(Lost, match="Timeout"):
            await calling
    assert arrived_whole == [True]


async def test_an_upload_that_the_server_stops_reading_is_a_silence(serve, call, tls):
    with pytest.raises(Lost, match="Timeout"):
        await call(await serve(lambda *_: asyncio.Event().wait(), tls), LARGE)


async def test_an_upload_goes_on_after_its_answer_has_begun(serve, call, tls):
    async def script(head, reader, writer):
        writer.write(response(b"Yes")[:-1])
        await reader.readexactly(len(LARGE))
        writer.write(b"s")

    assert await call(await serve(script, tls), LARGE, read_s=10) == (200, b"Yes")


async def test_a_connection_is_used_again_after_a_whole_upload(serve, call, tls):
    async def script(head, reader, writer):
        await reader.readexactly(2**20 + 1)
        writer.write(response(b"Yes"))

    address = await serve(script, tls)
    for _ in range(2):
        assert await call(address, bytes(2**20 + 1)) == (200, b"Yes")
        await asyncio.sleep(2 * SILENCE_S)
    assert serve.connections == 1


async def test_a_compressed_body_is_inflated_within_the_limit(serve, call):
    def zipped(body):
        return saying(response(gzip.compress(body), headers=b"Content-Encoding: gzip\r\n"))

    assert await call(await serve(zipped(b"Yes" * 99_999))) == (200, b"Yes" * 99_999)
    with pytest.raises(OverflowError):
        await call(await serve(zipped(LARGE)))


@pytest.fixture
async def proxied(serve, monkeypatch):
    """The lines of each head that a proxy with a password gets. It refuses to make tunnels."""
    heads = []

    async def script(head, reader, writer):
        heads.append(head.decode().split("\r\n"))
        writer.write(response(b"", 403 if head.startswith(b"CONNECT") else 200))

    address = await serve(script)
    monkeypatch.setenv("no_proxy", "inside.test")
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, address.replace("//", "//me:pw@"))
    return heads


async def test_a_plain_proxy_gets_its_password_each_time_and_none_in_the_address(proxied, call):
    for _ in range(2):
        assert await call("http://you:secret@provider.test/v1?a=b") == (200, b"")
    assert proxied[0] == proxied[1]
    assert proxied[0][0] == "GET http://provider.test/v1?a=b HTTP/1.1"
    passwords = {"Proxy-Authorization: Basic bWU6cHc=", "Authorization: Basic eW91OnNlY3JldA=="}
    assert passwords <= set(proxied[0])


async def test_a_refused_tunnel_sent_nothing_and_quotes_no_password(proxied, call):
    with pytest.raises(NotSent, match=r"^ClientHttpProxyError$"):
        await call("https://you:secret@provider.test/v1")
    (head,) = proxied
    assert head[0] == "CONNECT provider.test:443 HTTP/1.1"
    assert [each for each in head if "Auth" in each] == ["Proxy-Authorization: Basic bWU6cHc="]
