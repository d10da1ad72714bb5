"""JSON that common libraries write and read, though it is not strictly valid."""

import json

from aiohttp import web

from tests.gateway.helpers import answer_with
from tests.rigs.cluster import chat
from tests.rigs.webhooks import Receiver, deliver, hook

ANSWER = {"choices": [{"message": {"content": "half \udcad"}, "finish_reason": "stop"}]}


async def test_half_an_emoji_goes_from_a_delivery_to_its_callback(carpool, provider, hook_secrets):
    answer_with(provider, lambda _: web.json_response(ANSWER))
    async with Receiver() as receiver:
        body = chat("{{ payload.text }} {{ payload.list }}")
        settings = hook(body=body, entity="{{ payload.text }}", callback_url=f"{receiver.url}/done")
        cluster = await carpool(webhooks={"odd": settings})
        unused = {"type": "\ud83d", "unused": "\udcad", "score": float("nan")}
        payload = json.dumps(unused | {"text": "a\udcad", "list": ["\udcad"]}).encode("utf-8-sig")
        assert (await deliver(cluster, "odd", "1", payload)).json["accepted"] == 1
        assert (await deliver(cluster, "odd", "2", unused)).json["dead_lettered"]
        (result,) = await receiver.has(1)
    assert provider.calls[0].body["messages"][0]["content"] == 'a\ufffd ["\\udcad"]'
    assert json.loads(result.reply["text"]) == ANSWER
