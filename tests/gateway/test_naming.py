"""What a caller needs to ask about a request reaches it."""

import pytest
from aiohttp import web

from carpool.workflows.simulator import stream_frames
from carpool.workflows.simulator.replies import answer_body
from tests.rigs.cluster import CHAT, chat

HEADER = "x-carpool-provider-request-id"


@pytest.mark.parametrize(
    ("url", "body", "status"),
    [
        (CHAT, chat("Why?"), 200),
        (CHAT, chat("Why?", stream=True), 200),
        (CHAT, chat("Why?"), 400),
        (CHAT, chat("Why?", temperature=1), 200),
        ("/v1/embeddings", {"model": "sim-embed", "input": ["a", "b"]}, 200),
    ],
)
async def test_the_providers_request_id_reaches_the_caller_and_the_audit(
    carpool, provider, url, body, status
):
    async def hook(call, _):
        headers = {"x-request-id": "req_abc"}
        if status != 200:
            return web.json_response({"error": {"message": "No"}}, status=status, headers=headers)
        if body.get("stream"):
            text = b"".join(stream_frames(call))
            return web.Response(body=text, content_type="text/event-stream", headers=headers)
        return web.json_response(answer_body(call), headers=headers)

    cluster, provider.hook = await carpool(), hook
    got = await cluster.post(url, body)

    assert (got.status, got.headers[HEADER]) == (status, "req_abc")
    record, *_ = await cluster.events(cluster.topics.audit, 1)
    assert record["attempts"][0]["provider_request_id"] == "req_abc"


async def test_a_404_names_the_path_but_not_the_query(carpool):
    cluster = await carpool()
    got = await cluster.post("/v1/v1/chat/completions?key=secret", chat("Why?"))

    assert got.status == 404
    assert "'/v1/v1/chat/completions'" in got.json["error"]["message"]
    assert b"secret" not in got.body
