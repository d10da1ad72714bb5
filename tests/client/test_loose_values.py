"""Values as ordinary programs write them."""

import json

import numpy
import pytest

from carpool.client import CarpoolError
from tests.rigs.cluster import CHAT, chat


async def test_an_event_may_have_null_fields_and_a_numeric_id(carpool):
    cluster = await carpool(gateways=0)
    nulls = dict.fromkeys(["priority", "share", "headers", "files", "v", "kind", "traceparent"])
    event = {"caller": "c", "url": CHAT, "body": chat("Why?")}
    await cluster.produce(event | nulls | {"id": 7}, event | {"id": 8, "priority": "high"})

    replies = {each["id"]: each["status"] for each in await cluster.replies(2)}
    assert replies == {"7": "ok", "8": "error"}


async def test_the_client_takes_numpy_values(carpool, provider):
    cluster = await carpool(gateways=0)
    client = await cluster.client()
    body = chat("Why?", top_p=numpy.float32(0.5), stop=numpy.array(["a", "b"]), user=None)

    assert (await client.chat(body, priority=numpy.int64(3))).status == "ok"
    sent = json.loads(provider.calls[0].raw)
    assert (sent["top_p"], sent["stop"], sent["user"]) == (0.5, ["a", "b"], None)
    texts = ["a", "b"]
    assert await client.embed("sim-embed", numpy.array(texts)) == await client.embed(
        "sim-embed", texts
    )


async def test_the_client_names_a_value_that_json_cannot_hold(carpool, provider):
    cluster = await carpool(gateways=0)
    client = await cluster.client()
    for body, options, named in [
        (chat(float("nan")), {}, r"body.messages\[0\].content is NaN"),
        (chat("Why?", bias=numpy.array([1, numpy.inf])), {}, r"body.bias\[1\]"),
        (chat("Why?", user=object()), {}, "of type object"),
        (chat("Why?"), {"timeout_s": float("nan")}, "timeout_s"),
    ]:
        with pytest.raises(CarpoolError, match=named):
            await client.chat(body, **options)
    assert provider.calls == []
