"""What Anthropic's tools, errors and rate headers mean."""

import pytest

from carpool.dispatch.provider.signals import classify, rate_headers
from carpool.schemas.dialects.anthropic.generation import Messages
from carpool.workflows.running.upstreams import routes_from_keys
from tests.schemas.planning import plan, planner

ALONE = planner(tenants={})
OLD = {"model": "claude", "messages": [], "temperature": 0}


@pytest.mark.parametrize(
    ("fields", "unshared"),
    [
        ({}, ""),
        ({"temperature": None}, "sampled"),
        ({"tools": [{"name": "own"}]}, "tools"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools"),
        ({"tools": [{"name": "own"}], "tool_choice": {"type": "none"}}, ""),
        ({"tools": [{"name": "own"}], "tool_choice": {"type": "any"}}, ""),
        ({"tools": [{"type": "web_search_20250305"}], "tool_choice": {"type": "any"}}, "tools"),
        ({"tools": [{"type": "code_execution_20250825"}]}, "changes-state"),
        ({"tools": [{"type": "a_new_kind_20270101"}]}, "changes-state"),
        ({"messages": [{"role": "system", "tools": [{"type": "mcp_toolset"}]}]}, "changes-state"),
        ({"mcp_servers": [{"url": "https://example.org"}]}, "changes-state"),
        ({"thread": {"type": "create"}}, "changes-state"),
        ({"container": "container_1"}, "changes-state"),
    ],
)
def test_what_is_shared(fields, unshared):
    assert plan(OLD | fields, Messages.path, by=ALONE).unshared == unshared


def test_versions_do_not_share():
    headers = [{"anthropic-version": each} for each in ("2023-06-01", "2026-10-21")]
    assert len({plan(OLD, Messages.path, by=ALONE, headers=h).fingerprint for h in headers}) == 2


def test_a_spend_limit_is_not_waited_for_but_a_rate_limit_is():
    error = {"type": "rate_limit_error", "message": "No"}
    headers = {
        "date": "Mon, 04 Jan 2027 12:00:00 GMT",
        "anthropic-ratelimit-output-tokens-remaining": "0",
        "anthropic-ratelimit-output-tokens-reset": "2027-01-04T12:00:07Z",
    }
    spent = error | {"details": {"error_code": "enforced_spend_limit_reached"}}

    assert classify(429, headers, error, now=0) == ("throttled", 7)
    assert classify(429, {}, spent, now=0) == ("exhausted", None)
    assert "anthropic-ratelimit-requests-limit" in [each.limit for each in rate_headers()]


def test_only_files_that_its_code_wrote_are_made_by_a_message():
    written = {"content": {"content": [{"file_id": "file_1"}]}}
    blocks = [written | {"type": "bash_code_execution_tool_result"}]
    blocks += [{"type": "mcp_tool_result", "content": {"content": [{"file_id": "theirs"}]}}]
    answer = {"id": "msg_1", "container": {"id": "container_1"}, "content": blocks}

    assert {each.id for each in Messages().made(answer)} == {"msg_1", "container_1", "file_1"}


def test_its_key_makes_a_route(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    assert routes_from_keys()["anthropic"] == {
        "kind": "anthropic",
        "base_url": "https://api.anthropic.com",
        "api_key_env": "ANTHROPIC_API_KEY",
    }
