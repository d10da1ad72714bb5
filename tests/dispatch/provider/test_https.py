"""Real providers are reached over TLS, which the simulator does not speak."""

import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.rigs.cluster import CHAT, chat, said
from tests.transport.clusters.secured import certificate


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_key_goes_only_to_a_trusted_certificate(carpool, tmp_path, monkeypatch, trusted):
    keys, pem = [], certificate(tmp_path / "provider.pem")

    async def answer(request):
        keys.append(request.headers["authorization"])
        return web.json_response({"choices": [{"message": {"content": "Yes"}}]})

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    server = RawTestServer(answer, scheme="https")
    await server.start_server(ssl=context)
    monkeypatch.setenv("PROVIDER_KEY", "sk-secret")
    monkeypatch.setenv("SSL_CERT_FILE", pem if trusted else certificate(tmp_path / "other.pem"))
    route = {"base_url": str(server.make_url("/v1")), "api_key_env": "PROVIDER_KEY"}
    try:
        cluster = await carpool(processes=True, route=route | {"outage_wait_s": 0})
        response = await cluster.post(CHAT, chat("Secure?"))
    finally:
        await server.close()

    if trusted:
        assert (said(response.json), set(keys)) == ("Yes", {"Bearer sk-secret"})
    else:
        assert (response.json["error"]["code"], keys) == ("provider_unavailable", [])
