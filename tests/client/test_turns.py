"""A large answer does not keep the event loop from other callers."""

import asyncio
from collections import Counter

import pytest

from carpool.schemas.dialects.openai import embeddings


@pytest.mark.parametrize("way", ["gateway", "client"])
async def test_others_get_turns_while_vectors_are_rendered(carpool, monkeypatch, way):
    cluster, loop = await carpool(), asyncio.get_running_loop()
    turn, rendered, unpack = 0, Counter(), embeddings.unpack

    def tick():
        nonlocal turn, ticking
        turn, ticking = turn + 1, loop.call_soon(tick)

    def counted(packed):
        rendered[turn] += 1
        return unpack(packed)

    monkeypatch.setattr(embeddings, "unpack", counted)
    ask = cluster.post if way == "gateway" else (await cluster.client()).request
    body = {"model": "sim-embed", "dimensions": 3072, "input": list(map(str, range(100)))}
    ticking = loop.call_soon(tick)
    try:
        got = await ask("/v1/embeddings", body)
    finally:
        ticking.cancel()

    assert len((got.json if way == "gateway" else got.body)["data"]) == rendered.total() == 100
    assert max(rendered.values()) < 25
