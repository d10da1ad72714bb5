"""What a body costs to plan is bounded, and the bounds are above real use."""

import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.schemas.bodies import fingerprint
from carpool.schemas.errors import Refusal
from carpool.schemas.planning import embeddings
from tests.rigs.cluster import CHAT, chat
from tests.schemas.planning import EMBED, GENERATE, gemini, plan, planner

MANY = 1_000_000
BATCH = "/v1beta/models/gemini-e:batchEmbedContents"


def with_field(value):
    return json.dumps(chat("A"))[:-1] + f',"extra":{value}}}'


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


FLOODS = {
    "floats": lambda: with_field("[" + "1e20," * MANY + "1]"),
    "arrays": lambda: with_field("[" + "[]," * MANY + "1]"),
    "strings": lambda: with_field("[" + '"\\\\",' * MANY + "1]"),
    "keys": lambda: with_field("{" + '"a":1,' * MANY + '"b":1}'),
    "long numbers": lambda: with_field("[" + ("9" * 4000 + ",") * 1000 + "1]"),
    "beside tokens": lambda: with_field("[" + "1," * MANY + '1],"input":[[1]]'),
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_of_values_is_refused_unparsed(name):
    body = FLOODS[name]()

    def refuse():
        with pytest.raises(Refusal, match="JSON values") as refused:
            plan(body)
        assert refused.value.fault.code == "too_large"

    assert peak_of(refuse) < 4 * len(body)


def test_punctuation_in_text_does_not_count():
    # Its length is odd, so that the escapes fall on each side of where the counter's slices end.
    text = '[{"a\\", "b,"}],'
    assert plan(chat(text * (MANY // 2))).fingerprint


def test_the_most_inputs_fit():
    content = {"role": "user", "parts": [{"text": "a"}]}
    item = {
        "model": "m",
        "content": content,
        "taskType": "X",
        "title": "t",
        "outputDimensionality": 8,
    }
    assert plan({"requests": [item] * 20_000}, BATCH).inputs == 20_000


def test_token_arrays_are_planned_without_an_object_for_each_token():
    inputs = [[n, *range(1000, 1100)] for n in range(20_000)]
    body = json.dumps({"model": "m", "input": inputs})
    assert peak_of(lambda: plan(body, EMBED)) < 5 * len(body)

    planned = plan(body, EMBED)
    assert (json.loads(embeddings.split(planned)[7])["input"], planned.inputs) == (
        [inputs[7]],
        20_000,
    )
    assert (json.loads(fingerprint.outgoing(planned.body, "other"))["input"] == inputs) is True


def test_unparsed_token_arrays_keep_their_fingerprint(monkeypatch):
    body = json.dumps({"model": "m", "input": [list(range(50))] * 10}, indent=1)
    parsed = plan(body, EMBED, by=planner()).fingerprint
    monkeypatch.setattr(fingerprint, "MAX_VALUES", 100)
    assert plan(body, EMBED, by=planner()).fingerprint == parsed


def test_a_large_body_is_counted_once_and_vouches_for_no_other(monkeypatch):
    count, counted = fingerprint.count_values, []
    monkeypatch.setattr(
        fingerprint, "count_values", lambda *given: counted.append(1) or count(*given)
    )
    zeros = b"0," * fingerprint.MAX_VALUES + b"0"
    light, heavy = b'{"once":"%b"}' % zeros, b'{"once":[%b]}' % zeros
    assert fingerprint.parse(light) == {"once": zeros.decode()}
    assert fingerprint.outgoing(light, None) == light
    assert len(counted) == 1
    for _ in range(2):
        with pytest.raises(Refusal, match="JSON values"):
            fingerprint.parse(heavy)


def test_nested_schemas_are_encoded_once(monkeypatch):
    encode, sizes = fingerprint._encode, []
    monkeypatch.setattr(fingerprint, "_encode", lambda value: sizes.append(1) or encode(value))
    plan(with_field('{"properties":' * 100 + "{}" + "}" * 100))
    assert len(sizes) == 1


def test_blank_lines_are_trimmed_in_little_memory():
    text = "\n" * MANY + "A"
    assert peak_of(lambda: fingerprint.trim_edges(text)) < 2 * MANY


@settings(max_examples=500)
@given(st.text(" \t\r\nA", max_size=8))
def test_edges_are_leading_blank_lines_and_trailing_space(text):
    assert fingerprint.trim_edges(text) == re.sub(r"\A([ \t]*\r?\n)+", "", text).rstrip(" \t\r\n")


@pytest.mark.parametrize(
    ("url", "body", "options"),
    [
        (CHAT, chat("A"), {"headers": {f"h{n}": "" for n in range(200_000)}}),
        (GENERATE, gemini("A", tools=[{f"kind_{n}": {} for n in range(1000)}]), {}),
    ],
    ids=["options", "kinds of tool"],
)
def test_a_flood_of_names_is_refused(url, body, options):
    with pytest.raises(Refusal, match=r"over 1 MiB|not the API's"):
        plan(body, url, **options)
