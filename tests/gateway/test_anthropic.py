"""Anthropic's SDK, and LangChain's client for it, through the gateway."""

import asyncio
import json

import anthropic
import pytest
from aiohttp import web
from langchain_anthropic import ChatAnthropic
from pydantic import BaseModel

from carpool.workflows.simulator import (
    answer_body,
    answer_for,
    anthropic_error,
    send_frames,
    stream_frames,
)
from tests.gateway.conftest import ACME, KEYS
from tests.gateway.helpers import (
    answer_with,
    anthropic_sdk,
    closed_with,
    hold_after,
    stream_with,
    waiters,
)
from tests.rigs.cluster import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

CLAUDE = "claude-sonnet-5"
CI = {"x-carpool-workload": "ci"}
WEATHER = {
    "name": "weather",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}


class Capital(BaseModel):
    city: str


def asking(prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return {"model": CLAUDE, "max_tokens": 100, "messages": messages} | fields


async def streamed(sdk, **request):
    async with sdk.messages.stream(**request) as stream:
        return await stream.get_final_message()


async def test_a_message_is_sampled_unless_a_workload_says_otherwise(cluster, sim, prompt):
    create = anthropic_sdk(cluster).messages.create
    own = [await create(**asking(prompt)) for _ in "ab"]
    shared = [await create(**asking(prompt), extra_headers=CI) for _ in "ab"]

    assert own[0].content[0].text == f"{answer_for(prompt)} #1"
    assert own[0].id != own[1].id
    assert shared[0] == shared[1]
    assert len(sim.calls) == 3


async def test_the_provider_gets_the_callers_version_and_only_the_routes_key(cluster, sim, prompt):
    sdk = anthropic_sdk(cluster)
    for betas in (["one"], ["two"]):
        await sdk.beta.messages.create(**asking(prompt), betas=betas, extra_headers=CI)

    assert [call.headers["anthropic-beta"] for call in sim.calls] == ["one", "two"]
    assert sim.calls[0].headers["anthropic-version"] == sdk.default_headers["anthropic-version"]
    assert KEYS["acme"] not in str(sim.calls[0].headers)


async def test_an_older_client_is_shared_at_temperature_0(cluster, sim, prompt):
    old = {"x-api-key": KEYS["acme"], "anthropic-version": "2023-06-01"}
    got = [await cluster.post("/v1/messages", asking(prompt, temperature=0), old) for _ in "ab"]

    assert [each.headers["x-carpool-served"] for each in got] == ["called", "cached"]


async def test_200_identical_streams_over_two_gateways_make_one_call(cluster, sim, prompt):
    release = hold_after(sim, count=4)
    sdks = [anthropic_sdk(cluster, gateway, default_headers=CI) for gateway in (0, 1)]
    asked = asyncio.gather(*(streamed(sdks[n % 2], **asking(prompt)) for n in range(200)))
    await eventually(lambda: waiters(cluster) == 200)
    release.set()
    messages = await asked

    assert {each.content[0].text for each in messages} == {f"{answer_for(prompt)} #1"}
    assert {(each.stop_reason, each.usage.output_tokens) for each in messages} == {
        ("end_turn", sim.calls[0].completion_tokens)
    }
    assert len(sim.calls) == 1


async def test_a_forced_tool_is_an_output_schema_whole_and_streamed(cluster, sim, prompt):
    sdk = anthropic_sdk(cluster, default_headers={"x-carpool-workload": "extraction"})
    request = asking(prompt, tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"})
    whole = [await sdk.messages.create(**request) for _ in "ab"]
    streams = [await streamed(sdk, **request) for _ in "ab"]

    assert {tuple(each.content[0].input) for each in whole + streams} == {("city",)}
    assert len(sim.calls) == 2


async def test_an_answer_that_breaks_its_schema_is_asked_for_again(cluster, sim, prompt):
    async def hook(call, request):
        if call.number == 1:
            call.text = '{"town": "Rome"}'

    sim.hook = hook
    answer = await anthropic_sdk(cluster).messages.parse(**asking(prompt), output_format=Capital)

    assert isinstance(answer.parsed_output, Capital)
    assert len(sim.calls) == 2


@pytest.mark.parametrize("reason", ["max_tokens", "pause_turn", "refusal", "a_new_reason"])
async def test_an_unclean_stop_is_passed_on_and_not_cached(cluster, sim, prompt, reason):
    answer_with(sim, lambda call: web.json_response(answer_body(call) | {"stop_reason": reason}))
    create = anthropic_sdk(cluster, default_headers=CI).messages.create

    assert [(await create(**asking(prompt))).stop_reason for _ in "ab"] == [reason] * 2
    assert len(sim.calls) == 2


async def test_a_stream_that_stops_short_raises_in_the_sdk(cluster, sim, prompt):
    stream_with(sim, lambda call: stream_frames(call)[:-1])
    with pytest.raises(anthropic.APIStatusError, match="ended early"):
        await streamed(anthropic_sdk(cluster), **asking(prompt))


async def test_an_overload_is_retried_also_as_a_streams_first_event(cluster, sim, prompt):
    async def hook(call, request):
        if call.number == 1:
            return anthropic_error(529)
        if call.number == 3:
            error = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
            frame = b"event: error\ndata: %b\n\n" % json.dumps(error).encode()
            return await send_frames(call, request, [frame])

    sim.hook = hook
    sdk = anthropic_sdk(cluster, max_retries=0)

    assert (await sdk.messages.create(**asking(prompt))).stop_reason == "end_turn"
    assert (await streamed(sdk, **asking(prompt))).stop_reason == "end_turn"
    assert len(sim.calls) == 4


async def test_a_hosted_tool_that_may_act_is_never_sent_twice(cluster, sim, prompt):
    answer_with(sim, lambda call: anthropic_error(500))
    tools = [{"type": "code_execution_20250825", "name": "code_execution"}]
    with pytest.raises(anthropic.InternalServerError):
        await anthropic_sdk(cluster).messages.create(**asking(prompt, tools=tools))

    assert len(sim.calls) == 1


async def test_errors_are_in_its_dialect(cluster, sim, prompt):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        await anthropic_sdk(cluster, key="wrong").messages.create(**asking(prompt))
    assert refused.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="No anthropic route"):
        await anthropic_sdk(cluster).messages.create(**asking(prompt, model="gpt-4o-mini"))
    assert not sim.calls

    with pytest.raises(anthropic.BadRequestError, match="temperature: not supported"):
        await anthropic_sdk(cluster).messages.create(
            **asking(prompt), extra_body={"temperature": 0}
        )


async def test_token_counts_are_shared_and_models_are_listed(cluster, sim, prompt):
    sdk, messages = anthropic_sdk(cluster), asking(prompt)["messages"]
    counts = [await sdk.messages.count_tokens(model=CLAUDE, messages=messages) for _ in "ab"]

    assert [each.input_tokens for each in counts] == [sim.calls[0].prompt_tokens] * 2
    assert len(sim.calls) == 1
    assert [model.id async for model in sdk.models.list()] == [CLAUDE]
    assert (await sdk.models.retrieve(CLAUDE)).display_name == CLAUDE.title()


async def test_a_plain_question_reaches_it(cluster, prompt):
    question = {"model": CLAUDE, "prompt": prompt, "temp": 0}

    assert (await cluster.post("/model", question, ACME)).body.decode() == answer_for(prompt)


async def test_langchain_invokes_streams_and_extracts(cluster, sim, prompt):
    model = ChatAnthropic(model=CLAUDE, base_url=cluster.url, api_key=KEYS["acme"], max_tokens=100)
    closed_with(cluster, model._async_client)
    whole = await model.ainvoke(prompt)
    pieces = [chunk.text async for chunk in model.astream(prompt)]
    extracted = await model.with_structured_output(Capital).ainvoke(prompt)

    assert whole.text == f"{answer_for(prompt)} #1"
    assert "".join(pieces) == f"{answer_for(prompt)} #2"
    assert isinstance(extracted, Capital)
