"""A tool counts wherever a request declares it."""

import pytest

from carpool.schemas.errors import Refusal
from tests.rigs.cluster import chat
from tests.schemas.planning import RESPONSES, checked, plan, planner

MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.example"}
LOOKUP = {"type": "function", "name": "lookup", "parameters": {"type": "object"}}
OWN_ROUTES = planner({"allow_state": True})


def namespace(*tools):
    return {"type": "namespace", "name": "crm", "tools": list(tools)}


def with_item(item, **fields):
    return {
        "model": "m",
        "temperature": 0,
        "input": [{"role": "user", "content": "A"}, item],
    } | fields


PLACES = {
    "additional_tools": lambda tool: {"type": "additional_tools", "tools": [tool]},
    "added": lambda tool: {"type": "configuration_update", "tools": {"add": [tool]}},
    "replaced": lambda tool: {"type": "configuration_update", "tools": {"replace": [tool]}},
    "tool_search_output": lambda tool: {"type": "tool_search_output", "tools": [tool]},
    "a new item": lambda tool: {"type": "grant", "scope": [{"extra_tool": tool}]},
    "a message": lambda tool: {"role": "developer", "content": "B", "tools": [tool]},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "tool",
    [MCP, {"type": "new"}, {"type": "web_search"}, LOOKUP, namespace(MCP), namespace(LOOKUP)],
)
@pytest.mark.parametrize("share", ["auto", "always"])
def test_a_tool_in_an_item_is_treated_as_in_tools(place, tool, share):
    listed = plan(with_item({"role": "user", "content": "B"}, tools=[tool]), RESPONSES, share=share)
    added = plan(with_item(PLACES[place](tool)), RESPONSES, share=share)
    assert (added.changes_state, added.unshared, added.ttl_s) == (
        listed.changes_state,
        listed.unshared,
        listed.ttl_s,
    )


@pytest.mark.parametrize(
    "body",
    [
        with_item({"role": "user", "content": "B"}, tools=[namespace(LOOKUP, namespace(MCP))]),
        with_item({"type": "grant", "servers": {"first": MCP}}),
        with_item({"type": "mcp_approval_response", "approval_request_id": "a", "approve": True}),
        with_item({"role": "user", "content": "B"}, prompt={"id": "pmpt_1"}),
    ],
)
def test_these_change_state(body):
    planned = plan(body, RESPONSES, by=OWN_ROUTES, workload="ci")
    assert (planned.changes_state, planned.unshared) == (True, "changes-state")


def test_a_chat_message_may_declare_a_tool_too():
    assert plan(chat("", messages=[{"role": "system", "tools": [MCP]}])).changes_state


@pytest.mark.parametrize(
    "item",
    [
        {"type": "configuration_update", "tools": {"remove": [MCP]}},
        {"type": "function_call_output", "call_id": "c", "output": '{"type": "mcp"}'},
        {"type": "tool_search_call", "arguments": {"tools": [MCP]}},
    ],
)
def test_a_mere_mention_declares_nothing(item):
    assert plan(with_item(item), RESPONSES).ttl_s == 120


@pytest.mark.parametrize(
    "item",
    [
        {"type": "mcp_approval_response", "approval_request_id": "theirs", "approve": True},
        PLACES["added"]({"type": "file_search", "vector_store_ids": ["theirs"]}),
    ],
)
def test_an_item_may_not_refer_to_another_tenants_state(item):
    with pytest.raises(Refusal, match="allow_state"):
        checked(with_item(item), RESPONSES)
