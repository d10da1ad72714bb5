"""Limits, bad inputs and bad answers."""

import asyncio
import base64
import math
import struct

import pytest
from aiohttp import web

from carpool.workflows.simulator import answer_body, error_for, openai_error, tokens_in
from tests.workflows.ingest.rig import (
    EMBEDDINGS,
    WAYS,
    Failed,
    on_the_shared_loop,
    refusing,
    texts,
    vectors_for,
)

pytestmark = on_the_shared_loop


async def merged(rig, inputs, model):
    """Each input's vector or status, when each has its own caller and all go out in one call."""
    release = rig.hold()
    blocker = asyncio.ensure_future(rig.embed(texts(1), model=model))
    await rig.provider.wait_for_calls(rig.provider.stats.calls + 1)
    asks = (rig.embed([text], model=model) for text in inputs)
    answers = asyncio.gather(blocker, *asks, return_exceptions=True)
    await rig.until_waiting(len(inputs) + 1)
    release.set()
    return [each.status if isinstance(each, Failed) else each[0] for each in (await answers)[1:]]


def tampering(change):
    async def hook(call, request):
        body = answer_body(call)
        change(call.inputs, body["data"])
        return web.json_response(body)

    return hook


@pytest.mark.parametrize("way", WAYS)
async def test_a_bad_input_fails_its_own_request_with_the_providers_error(rig, way):
    good, bad = texts(2)
    rig.provider.hook = refusing([bad])
    with pytest.raises(Failed) as failure:
        await rig.embed([good, bad], way)
    assert failure.value.status == 400
    assert await rig.embed([good], way) == vectors_for([good])
    assert rig.billed == 1


@pytest.mark.parametrize("model", ["sim-named", "uncached-named"])
async def test_a_bad_input_is_named_by_its_index(rig, model):
    own = texts(40)
    rig.provider.hook = refusing([own[23]])
    got = await rig.cluster.post(EMBEDDINGS, {"model": model, "input": own})
    assert (got.status, got.json["error"]["message"]) == (400, "input[23]: This input is too long.")


@pytest.mark.parametrize("status", [400, 500])
async def test_a_bad_input_is_found_in_few_calls_and_fails_nobody_else(rig, status):
    own = texts(64)
    rig.provider.hook = refusing([own[41]], status)
    answers = await merged(rig, own, f"single-bad-{status}")
    assert answers == [*vectors_for(own[:41]), status, *vectors_for(own[42:])]
    assert rig.billed == 64  # With the one that held the route.
    retries = 5 if status == 500 else 0
    assert rig.provider.stats.calls <= 2 + 2 * math.log2(64) + 1 + retries


async def test_options_that_are_refused_do_not_cost_a_call_per_input(rig):
    async def hook(call, request):
        return error_for(call, 400, "This model does not take that option.")

    rig.provider.hook = hook
    assert await merged(rig, texts(64), "single-options") == [400] * 64
    assert rig.provider.stats.calls <= 8


async def test_a_token_cap_splits_a_request(rig):
    own = [text.ljust(160, ".") for text in texts(3)]

    async def hook(call, request):
        return error_for(call, 400, "Too long.") if call.prompt_tokens > 100 else None

    rig.provider.hook = hook
    assert await rig.embed(own, model="capped-a") == vectors_for(own)
    assert {call.status for call in rig.provider.calls} == {200}
    huge, small = texts(2)
    asks = (rig.embed([text], model="capped-a") for text in (huge * 50, small))
    refused, served = await asyncio.gather(*asks, return_exceptions=True)
    assert (refused.status, served) == (400, vectors_for([small]))


async def test_a_smaller_batch_limit_is_learnt_once(rig):
    rig.provider.max_inputs = 32
    own = texts(200)
    assert await rig.embed(own, model="sim-small") == vectors_for(own)
    rig.provider.reset()
    own = texts(200)
    assert await rig.embed(own, model="sim-small") == vectors_for(own)
    assert {call.status for call in rig.provider.calls} == {200}
    assert rig.provider.stats.calls <= 16


async def test_one_huge_input_does_not_shrink_later_batches(rig):
    async def hook(call, request):
        if call.prompt_tokens > 2000:
            return openai_error(400, "Requested too many, max 2000 tokens per request")

    rig.provider.hook = hook
    huge, *own = texts(16)
    assert tokens_in(huge := huge * 1000) > 2000
    assert await merged(rig, [huge, *own], "single-huge") == [400, *vectors_for(own)]
    rig.provider.reset()
    assert await merged(rig, own := texts(40), "single-huge") == vectors_for(own)
    assert rig.provider.stats.calls == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda _, rows: rows[0].pop("index"),
        lambda _, rows: [row.pop("index") for row in rows],
        lambda _, rows: rows.reverse(),
    ],
    ids=["no first index", "no index", "reversed"],
)
async def test_vectors_are_matched_by_index_or_else_by_place(rig, change):
    rig.provider.hook = tampering(change)
    assert await merged(rig, own := texts(3), "single-index") == vectors_for(own)
    assert rig.provider.stats.calls == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda _, rows: rows.__delitem__(slice(1, None)),
        lambda _, rows: len(rows) > 1 and rows.pop(0),
        lambda _, rows: [row.update(index=0) for row in rows],
    ],
    ids=["only one", "first missing", "same index"],
)
async def test_a_wrong_count_or_order_is_retried_singly(rig, change):
    rig.provider.hook = tampering(change)
    assert await merged(rig, own := texts(2), "single-count") == vectors_for(own)
    assert await rig.embed(own, model="single-count") == vectors_for(own)


@pytest.mark.parametrize("values", [[1.0] * 4, [math.nan] * 8, [-math.inf] * 8, []], ids=str)
async def test_an_unsound_vector_is_neither_sent_nor_stored(rig, values):
    own, model = texts(4), f"single-unsound-{len(values)}"

    def change(inputs, rows):
        if own[1] in inputs:
            packed = struct.pack(f"<{len(values)}f", *values)
            rows[inputs.index(own[1])]["embedding"] = base64.b64encode(packed).decode()

    rig.provider.hook = tampering(change)
    assert await merged(rig, own, model) == [*vectors_for(own[:1]), 502, *vectors_for(own[2:])]
    rig.provider.hook = None
    assert await rig.embed(own, model=model) == vectors_for(own)


@pytest.mark.parametrize("way", ["openai", "client", "kafka"])
async def test_vectors_of_a_replaced_model_are_not_mixed_with_the_old_ones(rig, way):
    old, new = texts(2)
    await rig.embed([old], way)
    rig.provider.dimensions = 16
    with pytest.raises(Failed) as failure:
        await rig.embed([old, new], way)
    assert failure.value.status == 502


@pytest.mark.parametrize("given", [[], None, 7, [None], ["a", 1], [[]], [["a"]], {"a": 1}], ids=str)
async def test_an_input_of_an_unknown_kind_is_for_the_provider_to_refuse(rig, given):
    async def hook(call, request):
        return error_for(call, 400)

    rig.provider.hook = hook
    got = await rig.cluster.post(EMBEDDINGS, {"model": "sim-embed", "input": given})
    assert (got.status, got.json["error"]["type"]) == (400, "invalid_request_error")
    assert rig.provider.stats.calls == 1


async def test_a_batch_that_fails_by_chance_goes_out_again_whole(rig):
    async def hook(call, request):
        return error_for(call, 503) if call.number == 2 else None

    rig.provider.hook = hook
    assert await merged(rig, own := texts(64), "single-chance") == vectors_for(own)
    assert [len(call.inputs) for call in rig.provider.calls] == [1, 64, 64]
