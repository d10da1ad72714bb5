"""A call that may have changed state is sent once, whatever comes back after a 2xx status."""

import json

import openai
import pytest
from aiohttp import web

from carpool.workflows.simulator import send_frames
from tests.dispatch.rig import Provider, Reply, Rig, codes, error, simulated

RESPONSES = "/v1/responses"
MCP = {"type": "mcp", "server_label": "bank", "server_url": "https://bank.example"}
PAID = {"type": "mcp_call", "name": "pay", "status": "completed"}
CALLED = {"type": "function_call"}
DECLARED = {"model": "sim-chat", "input": "Pay.", "tools": [MCP]}
HIDDEN = {"model": "sim-chat", "input": "Pay.", "temperature": 0}
HINT = {"retry-after-ms": "1"}


def failure(code, output=(PAID,)):
    return {"status": "failed", "error": {"code": code, "message": "No."}, "output": output}


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        (DECLARED, Reply(body=failure("rate_limit_exceeded"))),
        (DECLARED, Reply(body=failure("rate_limit_exceeded", output=[]))),
        (DECLARED, Reply(body=failure("insufficient_quota"))),
        (DECLARED, Reply(body=failure(401))),
        (DECLARED, error(424)),
        (HIDDEN, Reply(body=failure("rate_limit_exceeded"))),
        (HIDDEN, Reply(body=failure("server_error"))),
    ],
)
@simulated
async def test_it_is_not_sent_again_here_or_elsewhere(body, reply):
    async with Rig(provider := Provider(lambda _: reply), 1, {"fallback": ["backup"]}, {}) as rig:
        answer = await rig.send(body, url=RESPONSES)
    assert (provider.routes, codes([answer])) == (["main"], ["outcome_unknown"])


@pytest.mark.parametrize(
    ("url", "answer", "reusable"),
    [
        (RESPONSES, {"status": "completed", "output": [PAID, CALLED]}, False),
        (RESPONSES, failure("invalid_prompt"), False),
        (
            RESPONSES,
            {"status": "completed", "output": [{"type": "newly_invented_call"}, CALLED]},
            False,
        ),
        (RESPONSES, {"status": "completed", "output": [CALLED, {"type": "reasoning"}]}, True),
        ("/v1/chat/completions", {"choices": [{"message": {"executed_tools": [{}]}}]}, False),
    ],
)
@simulated
async def test_an_answer_that_shows_a_hosted_tool_is_not_cached(url, answer, reusable):
    async with Rig(Provider(lambda _: Reply(body=answer))) as rig:
        answer = await rig.send(HIDDEN, url=url)
    assert (answer.error, answer.reusable) == (None, reusable)


async def test_a_stream_that_fails_midway_is_not_sent_again(carpool, provider):
    async def fail(call, request):
        failed = {"type": "response.failed", "response": failure("rate_limit_exceeded")}
        events = [{"type": "response.created"}, failed]
        frames = [f"data: {json.dumps(event)}\n\n".encode() for event in events]
        return await send_frames(call, request, frames, 0.1, HINT)

    provider.hook = fail
    cluster = await carpool()
    await cluster.post(RESPONSES, DECLARED | {"stream": True}, {"idempotency-key": "once"})
    assert provider.stats.calls == 1


async def test_no_retry_or_redrive_runs_it_again(carpool, provider):
    async def fail(call, request):
        body = failure("rate_limit_exceeded")
        if not call.stream:
            return web.json_response(body, headers=HINT)
        event = json.dumps({"type": "response.failed", "response": body})
        return await send_frames(call, request, [f"data: {event}\n\n".encode()], 0, HINT)

    provider.hook = fail
    cluster = await carpool()
    bodies = [each | {"stream": stream} for each in (DECLARED, HIDDEN) for stream in (False, True)]
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none") as sdk:
        for number, body in enumerate(bodies):
            for _ in range(2):
                asked = sdk.responses.create(**body, extra_headers={"Idempotency-Key": str(number)})
                if body["stream"]:
                    with pytest.raises(openai.InternalServerError):
                        await asked
                else:
                    assert (await asked).output[0].name == "pay"
            assert provider.stats.calls == number + 1
    await cluster.post(RESPONSES, DECLARED)

    letters = await cluster.events(cluster.topics.dead_letters, at_least=5)
    assert {letter["reason"]["code"] for letter in letters} == {"outcome_unknown"}
    requests = len(await cluster.records(cluster.topics.requests))
    await cluster.cli("dlq", "redrive", "--all")
    assert len(await cluster.records(cluster.topics.requests)) == requests
    assert provider.stats.calls == 5
