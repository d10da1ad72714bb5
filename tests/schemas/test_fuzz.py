"""Whatever is written to `requests`, only a Refusal may escape. Anything else stops a worker."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from carpool.schemas import dialects
from carpool.schemas.errors import Refusal
from carpool.schemas.events import wire
from carpool.schemas.events.public import Request
from tests.rigs.cluster import CHAT, chat
from tests.schemas.planning import (
    EMBED,
    EMBED_CONTENT,
    GENERATE,
    IMAGES,
    RESPONSES,
    gemini,
    planner,
)

PLANNERS = [planner(), planner({"defaults": {"n": 1}, "embedding_ttl_s": 9}, tenants={})]
CONTENT = {"content": {"parts": [{"text": "a"}]}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
REQUESTS = [
    (CHAT, chat([{"type": "text", "text": "A"}], tools=TOOLS, tool_choice=TOOLS[0])),
    (RESPONSES, {"model": "m", "input": [{"role": "user", "content": "A"}], "tools": TOOLS}),
    (IMAGES, {"model": "m", "prompt": "A"}),
    (EMBED, {"model": "m", "input": ["a"], "encoding_format": "float"}),
    (GENERATE, gemini("A", generationConfig={}, toolConfig={"functionCallingConfig": {}})),
    (GENERATE, gemini("A", tools=[{"functionDeclarations": [{"name": "f"}]}])),
    (EMBED_CONTENT, CONTENT),
    (EMBED_CONTENT.replace("embedContent", "batchEmbedContents"), {"requests": [CONTENT]}),
]
EVENTS = [json.dumps({"id": "1", "caller": "c", "url": u, "body": b}) for u, b in REQUESTS]
# Random names would never reach the code that reads a field, so use those that it mentions.
SOURCE = "".join(path.read_text() for path in Path(dialects.__file__).parent.rglob("*.py"))
words = st.sampled_from(sorted({*re.findall(r'"(\w+)"', SOURCE), *Request.model_fields}))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)
fuzz = settings(
    max_examples=300,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def read_and_plan(event):
    wire.sender_of(event)
    for each in PLANNERS:
        with suppress(Refusal):
            request_id, caller, options, body, *_ = wire.read_event(event)
            assert len(each.plan(options, body).key(caller, request_id)) == 64


def containers(node):
    if isinstance(node, dict | list):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from containers(child)


@fuzz
@given(st.sampled_from(EVENTS), st.data())
def test_any_value_in_any_place(text, data):
    event = json.loads(text)
    for _ in range(data.draw(st.integers(1, 3))):
        node = data.draw(st.sampled_from(list(containers(event))))
        if isinstance(node, dict):
            node[data.draw(st.sampled_from([*node, "model"]) | words)] = data.draw(values)
        else:
            node.insert(0, data.draw(values))
    read_and_plan(json.dumps(event).encode())


@fuzz
@given(st.sampled_from(EVENTS), st.integers(0, 300), st.integers(0, 3), st.binary(max_size=4))
@example("", 0, 0, b"")
def test_any_bytes_in_any_place(text, at, length, noise):
    read_and_plan(text.encode()[:at] + noise + text.encode()[at + length :])


@pytest.mark.parametrize(
    "value",
    [
        *(b"1e999", b"-1e999", b"1e300", b'"\\ud800"', b'"\xff"', b'{"\\ud800":1}', b'"\\u0000"'),
        *(b'"9999-12-31T23:59:59-23:59"', b'"0001-01-01T00:00:00+23:59"'),
        pytest.param(b"9" * 5000, id="digits"),
        *(pytest.param(b"[" * n + b"]" * n, id=f"depth-{n}") for n in (200, 900, 100_000)),
    ],
)
def test_values_at_the_edge_of_what_a_parser_takes(value):
    for text in EVENTS:
        event = json.loads(text)
        places = [
            (node, name)
            for node in containers(event)
            if isinstance(node, dict)
            for name in [*node, "x"]
        ]
        for node, name in [*places, *((event, name) for name in Request.model_fields)]:
            before = dict(node)
            node[name] = "?"
            read_and_plan(json.dumps(event).encode().replace(b'"?"', value))
            node.clear()
            node.update(before)
