"""Which requests may share a call, and for how long. The tables are those of docs/sharing.md."""

import pytest

from carpool.schemas.errors import Refusal
from carpool.schemas.planning.sharing import REASONS
from tests.rigs.cluster import CHAT, chat
from tests.schemas.planning import (
    EMBED,
    GENERATE,
    IMAGES,
    RESPONSES,
    checked,
    gemini,
    plan,
    planner,
    with_schema,
)

SAMPLED = {"model": "m", "messages": [{"role": "user", "content": "A"}]}
EXTRACTION = SAMPLED | {"response_format": with_schema("a")}
LOOKUP = [{"type": "function", "function": {"name": "lookup"}}]
FORCED = {"tools": LOOKUP, "tool_choice": LOOKUP[0]}
COLD = {"generationConfig": {"temperature": 0}}
RESPONSE = {"model": "m", "input": "A", "temperature": 0}


def verdict(*request, **options):
    """How long its answer is reused, or the word for why it gets its own call."""
    planned = plan(*request, **options)
    assert not planned.unshared or (planned.unshared in REASONS and planned.ttl_s == 0)
    return planned.unshared or planned.ttl_s


@pytest.mark.parametrize(
    ("url", "body", "by_default", "with_always"),
    [
        (EMBED, {"model": "m", "input": "a"}, 30 * 86_400, 30 * 86_400),
        (CHAT, chat("A"), 120, 120),
        (CHAT, SAMPLED | {"seed": 0}, 120, 120),
        (CHAT, chat("A", **FORCED), 120, 120),
        (CHAT, chat("A", tools=LOOKUP, tool_choice="none"), 120, 120),
        (IMAGES, {"model": "m", "prompt": "A", "seed": 1}, 120, 120),
        (GENERATE, gemini("A", **COLD), 120, 120),
        (GENERATE, gemini("A", generation_config={"seed": 1}), 120, 120),
        (RESPONSES, RESPONSE | {"store": True}, 120, 120),
        (CHAT, SAMPLED, "sampled", 0),
        (CHAT, chat("A", temperature=1), "sampled", 0),
        (CHAT, chat("A", temperature=False), "sampled", 0),
        (CHAT, SAMPLED | {"seed": -1}, "sampled", 0),
        (CHAT, SAMPLED | {"seed": None}, "sampled", 0),
        (IMAGES, {"model": "m", "prompt": "A"}, "sampled", 0),
        (GENERATE, gemini("A"), "sampled", 0),
        (CHAT, EXTRACTION, "sampled-schema", 0),
        (CHAT, SAMPLED | FORCED, "sampled-schema", 0),
        (CHAT, chat("A", tools=LOOKUP), "tools", 0),
        (CHAT, chat("A", functions=[{"name": "lookup"}]), "tools", 0),
        (CHAT, chat("A", web_search_options={}), "tools", 0),
        (RESPONSES, RESPONSE | {"tools": [{"type": "web_search"}]}, "tools", 0),
        (GENERATE, gemini("A", tools=[{"google_search": {}}], **COLD), "tools", 0),
        (RESPONSES, RESPONSE | {"background": True}, "changes-state", "changes-state"),
        (RESPONSES, RESPONSE | {"tools": [{"type": "mcp"}]}, "changes-state", "changes-state"),
        (RESPONSES, RESPONSE | {"tools": [{"type": "new"}]}, "changes-state", "changes-state"),
    ],
)
def test_what_is_shared(url, body, by_default, with_always):
    assert verdict(body, url) == by_default
    assert verdict(body, url, share="always") == with_always
    assert verdict(body, url, share="never") in ("never", "changes-state")


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (None, ["sampled", "sampled-schema", "sampled-snapshot", "tools"]),
        ("extraction", ["sampled", 120, "sampled-snapshot", "tools"]),
        ("rag", ["sampled", "sampled-schema", 120, "tools"]),
        ("ci", [3600, 3600, 3600, 3600]),
    ],
)
def test_what_each_workload_shares(workload, expected):
    assert expected == [
        verdict(SAMPLED, workload=workload),
        verdict(EXTRACTION, workload=workload),
        verdict(SAMPLED, workload=workload, retrieval_snapshot="index-7"),
        verdict(EXTRACTION | {"tools": LOOKUP}, workload=workload, retrieval_snapshot="index-7"),
    ]


def test_tools_are_shared_only_if_every_one_is_read_only():
    by = planner(sharing={"read_only_tools": ["lookup"]})
    refund = {"type": "function", "function": {"name": "refund"}}
    assert verdict(chat("A", tools=LOOKUP), by=by) == 120
    assert verdict(chat("A", tools=[*LOOKUP, refund]), by=by) == "tools"


def test_a_request_overrides_its_workload_and_that_its_tenant():
    tenants = {"default": {"cache_ttl_s": 20, "workload": "quick"}, "other": {"cache_ttl_s": 30}}
    by = planner(tenants=tenants, workloads={"quick": {"cache_ttl_s": 10}})
    assert verdict(chat("A"), by=by, tenant="other") == 30
    assert verdict(chat("A"), by=by) == 10
    assert verdict(chat("A"), by=by, cache_ttl_s=5) == 5
    assert verdict(SAMPLED, by=by, workload="ci", share="never") == "never"


def test_a_caller_says_how_long_a_draw_is_reused_up_to_the_operators_cap():
    assert verdict(SAMPLED, share="always", cache_ttl_s=60) == 60
    assert verdict(SAMPLED, share="always", cache_ttl_s=10**6) == 3600


def test_overriding_a_built_in_workload_keeps_the_rest_of_it():
    by = planner(workloads={"extraction": {"cache_ttl_s": 600}})
    assert verdict(EXTRACTION, by=by, workload="extraction") == 600
    assert verdict(SAMPLED, by=by, workload="extraction") == "sampled"


def test_only_vectors_are_kept_for_embedding_ttl_s():
    by = planner({"embedding_ttl_s": 86_400})
    assert verdict({"model": "m", "input": "a"}, EMBED, by=by) == 86_400
    assert verdict(chat("A"), by=by) == 120


def test_requests_that_are_not_shared_have_keys_of_their_own():
    senders = [("a", "1"), ("a", "2"), ("b", "1"), ("a1", ""), ("", "a1")]
    assert len({plan(SAMPLED).key(*each) for each in senders}) == len(senders)
    assert len({plan(chat("A")).key(*each) for each in senders}) == 1
    assert plan(SAMPLED).key("a", "1") != plan(SAMPLED | {"n": 2}).key("a", "1")


def test_stored_state_is_refused_on_a_route_that_tenants_share():
    body = RESPONSE | {"conversation": "c"}
    with pytest.raises(Refusal, match="allow_state"):
        checked(body, RESPONSES)
    assert verdict(body, RESPONSES, by=planner({"allow_state": True})) == "changes-state"
