"""No schema holds up a worker. It is a real process, since a frozen loop cannot fail a test."""

import asyncio

import psutil
import pytest
from aiohttp import web

from tests.dispatch.rig import completion
from tests.rigs.cluster import CHAT, chat, eventually


def doubling(levels):
    """Each level refers to the next twice."""
    parts = {f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(levels)}
    return {"$defs": parts | {f"n{levels}": {"type": "integer"}}, "$ref": "#/$defs/n0"}


def operation(name):
    arguments = {"type": "array", "items": {"$ref": "#"}}
    return {"type": "object", "properties": {"args": arguments, "op": {"const": name}}}


EXPRESSION = {"anyOf": [*map(operation, "abcd"), {"type": "integer"}]}
BACKTRACKS = {"pattern": r"^(a|aa)+\1(?=c)$"}
NEVER_MATCHED = f'"{"a" * 80}b"'
WRONG_LEAF = '{"op": "d", "args": [' * 12 + '"leaf"' + "]}" * 12


def event(name, tenant, schema, answer):
    """The provider says the prompt back."""
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": name, "strict": True, "schema": schema},
    }
    body = chat(answer, response_format=wanted)
    return {"v": 1, "id": name, "caller": "test", "tenant": tenant, "url": CHAT, "body": body}


@pytest.mark.long
async def test_costly_checks_hold_up_neither_calls_nor_checks_of_others(
    carpool, provider, monkeypatch
):
    async def echo(call, request):
        return web.json_response(completion(call.body["messages"][0]["content"]).body)

    provider.hook = echo
    # The simulator would take for ever to make up an answer to some of these.
    monkeypatch.setattr("carpool.workflows.simulator.call.instance_of", lambda schema, text: None)
    route = {"max_concurrency": 2, "on_violation": "dead_letter"}
    cluster = await carpool(processes=True, gateways=0, tenants={"a": {}, "b": {}}, route=route)
    await cluster.produce(*(event(f"slow {n}", "a", BACKTRACKS, NEVER_MATCHED) for n in range(20)))
    await provider.wait_for_calls(20)
    await cluster.produce(
        event("plain", "b", {"type": "integer"}, '"a"'),
        event("matched", "b", {"pattern": "^a+$"}, '"a"'),
        event("unmatched", "b", {"pattern": "^a+$"}, '"b"'),
        event("wrong leaf", "b", EXPRESSION, WRONG_LEAF),
        event("doubling", "b", doubling(40), "1"),
    )
    ours, theirs = await asyncio.gather(cluster.replies(5, "b"), cluster.replies(20, "a"))

    def outcome(reply):
        return reply["error"]["code"] if "error" in reply else "reusable_until" in reply

    assert {reply["id"]: outcome(reply) for reply in ours} == {
        "plain": "contract_violation",
        "matched": True,
        "unmatched": "contract_violation",
        "wrong leaf": "contract_violation",
        "doubling": True,
    }
    assert {outcome(reply) for reply in theirs} == {False}  # Passed on, and not cached.
    (plain,) = (reply for reply in ours if reply["id"] == "plain")
    assert plain["answered_at"] < max(reply["answered_at"] for reply in theirs)

    # A checker does not outlive its worker.
    await cluster.produce(event("last", "b", {"pattern": "^a+$"}, '"aa"'))
    await cluster.replies(6, "b")
    checkers = psutil.Process(cluster.workers[0].process.pid).children()
    await cluster.workers[0].kill()
    assert checkers
    await eventually(lambda: not any(map(is_alive, checkers)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
