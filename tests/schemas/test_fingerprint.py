"""Which requests are equivalent: spelling never matters, and content always does."""

import json
import random
from hashlib import sha256

import pytest

from carpool.schemas.bodies import fingerprint
from tests.rigs.cluster import CHAT, chat
from tests.schemas.planning import (
    EMBED,
    EMBED_CONTENT,
    GENERATE,
    IMAGES,
    RESPONSES,
    gemini,
    plan,
    planner,
    with_schema,
)


def of(*request, **options):
    return plan(*request, **options).fingerprint


def test_the_encoding_of_version_1():
    route = sha256(b"openai https://provider.example/v1 None").hexdigest()[:16]
    encoded = (
        f'[1,"default","main","{route}","/v1/chat/completions","sim-chat",null,null,[],{{}}]'
        '{"messages":[{"content":"Hi","role":"user"}],"temperature":0}'
    )
    assert of(chat("Hi")) == sha256(encoded.encode()).hexdigest()


GOLDEN = {
    "926e05da7b6854e8": (
        CHAT,
        chat("\nCafé \U0001f697\t", top_p=0.1, big=1e300, response_format=with_schema("b", "a")),
    ),
    "e58e4af3106bfdde": (RESPONSES, {"model": "m", "input": "Hi ", "instructions": "Be brief"}),
    "8493d5a289a0fa1e": (IMAGES, {"model": "m", "prompt": "A car", "seed": 7}),
    "804ede28a164677c": (EMBED, {"model": "m", "input": " a ", "dimensions": 8}),
    "5864b7fd963328bf": (EMBED, {"model": "m", "input": [[1, 2], [3]]}),
    "7c7b9b8316456f35": (GENERATE, gemini("Hi", generationConfig={"temperature": 0})),
    "65837fe9882c6b08": (
        EMBED_CONTENT,
        {"content": {"parts": [{"text": "a"}]}, "taskType": "CLUSTERING"},
    ),
}


@pytest.mark.parametrize("golden", GOLDEN)
def test_golden_vectors(golden):
    """Stored answers are found by these. To change one, raise `VERSION`."""
    url, body = GOLDEN[golden]
    assert (fingerprint.VERSION, of(body, url)[:16]) == (1, golden)


def embed(text="x", **fields):
    return {"model": "m", "input": text} | fields, EMBED


def task(kind):
    return {"content": {"parts": [{"text": "x"}]}, "taskType": kind}, EMBED_CONTENT


def turns(*texts, role="user"):
    return (chat("", messages=[{"role": role, "content": text} for text in texts]),)


def parts(*texts):
    return turns([{"type": "text", "text": text} for text in texts])


def tool(*names):
    parameters = with_schema(*names)["json_schema"]["schema"]
    return (chat("A", tools=[{"type": "function", "function": {"parameters": parameters}}]),)


def number(text):
    return (json.dumps(chat("A", seed="?")).replace('"?"', text),)


EQUIVALENT = {
    "key order": ((chat("A"),), (dict(reversed(chat("A").items())),)),
    "stream false": ((chat("A"),), (chat("A", stream=False),)),
    "number spelling": (number("100"), number("1.0e2")),
    "edges": ((chat("A"),), (chat(" \r\n\nA \t\n"),)),
    "edges of a lone part": (parts("A"), parts("A\n")),
    "edges in Gemini": ((gemini("A"), GENERATE), (gemini("A\n"), GENERATE)),
    "vector format": (embed(), embed(encoding_format="base64")),
    "a list of one input": (embed("x"), embed(["x"])),
}
DIFFERENT = {
    "Gemini prompts": ((gemini("A"), GENERATE), (gemini("B"), GENERATE)),
    "Gemini models": ((gemini("A"), GENERATE), (gemini("A"), GENERATE.replace("-x", "-y"))),
    "Responses inputs": tuple(({"model": "m", "input": text}, RESPONSES) for text in "AB"),
    "APIs": (embed(), (embed()[0], RESPONSES)),
    "an unknown field": ((chat("A", num_ctx=2048),), (chat("A", num_ctx=8192),)),
    "schema order": tuple((chat("A", response_format=with_schema(*n)),) for n in ("ra", "ar")),
    "tool schema order": (tool("a", "b"), tool("b", "a")),
    "stream true": ((chat("A"),), (chat("A", stream=True),)),
    "null and absent": ((chat("A"),), (chat("A", stop=None),)),
    "true and 1": (number("1"), number("true")),
    "text and number": (number("1"), number('"1"')),
    "integers past a float": (number(f"{2**53}"), number(f"{2**53 + 1}")),
    "integers past 64 bits": (number(f"{2**70}"), number(f"{2**70 + 1}")),
    "floats past 2**53": (number(f"{2**53}.0"), number(f"{2**53 + 1}.0")),
    "indentation": ((chat("A"),), (chat("  A"),)),
    "inner space": ((chat("A B"),), (chat("A  B"),)),
    "letter case": ((chat("a"),), (chat("A"),)),
    "Unicode forms": ((chat("\xe9"),), (chat("e\u0301"),)),
    "an assistant's edges": (turns("A", role="assistant"), turns("A ", role="assistant")),
    "space between parts": (parts("A ", "B"), parts("A", "B")),
    "where a message ends": (turns("AB", "C"), turns("A", "BC")),
    "an input's edges": (embed("x"), embed("x\n")),
    "text and tokens": (embed("[1]"), embed([1])),
    "dimensions": (embed(dimensions=8), embed(dimensions=16)),
    "task types": (task("RETRIEVAL_QUERY"), task("RETRIEVAL_DOCUMENT")),
}


@pytest.mark.parametrize("case", EQUIVALENT)
def test_equivalent(case):
    first, second = EQUIVALENT[case]
    assert of(*first) == of(*second)


@pytest.mark.parametrize("case", DIFFERENT)
def test_different(case):
    first, second = DIFFERENT[case]
    assert of(*first) != of(*second)


def test_what_surrounds_the_body_counts_and_no_two_fields_run_together():
    surroundings = [
        {},
        {"tenant": "other"},
        {"schema_version": "1"},
        {"retrieval_snapshot": "1"},
        {"files": ["1"]},
        {"files": ["1", "2"]},
        {"files": ["1,2"]},
        {"headers": {"openai-beta": "1"}},
        {"by": planner({"base_url": "https://elsewhere.example/v1"})},
    ]
    assert len({of(chat("A"), **each) for each in surroundings}) == len(surroundings)


def test_how_a_caller_waits_does_not_count():
    assert of(chat("A"), priority=9, timeout_s=1, cache_ttl_s=5, workload="ci") == of(chat("A"))


def test_an_alias_is_the_model_that_it_stands_for_today():
    before, after = (planner(aliases={"fast": model}) for model in ("sim-chat", "newer"))
    aliased = chat("A", model="fast")
    assert of(chat("A")) == of(aliased, by=before) != of(aliased, by=after)


def test_the_operator_may_ignore_more_or_less():
    lenient = planner({"ignore_fields": ["user"], "defaults": {"n": 1}})
    exact = planner(sharing={"whitespace": "exact"})
    assert of(chat("A", user="u", n=1.0), by=lenient) == of(chat("A"), by=lenient)
    assert len({of(chat("A", n=n), by=lenient) for n in (1, 2, True)}) == 3
    assert of(chat("A\n"), by=exact) != of(chat("A"), by=exact)


def test_the_provider_gets_the_callers_own_bytes_or_else_what_was_hashed():
    spelled = b'{ "temperature": 0.0, "model": "m", "prompt": "A\\n" }'
    assert fingerprint.outgoing(spelled, "m") == spelled
    repeated = b'{"model":"m","prompt":"A","prompt":"B"}'
    assert fingerprint.outgoing(repeated, "m") == b'{"model":"m","prompt":"B"}'
    assert of(repeated.decode(), IMAGES) == of({"model": "m", "prompt": "B"}, IMAGES)


def random_text(rng):
    return "".join(rng.choices('ab ,:"\\/{}[]\n\0é\U0001f697', k=rng.randrange(4)))


def random_value(rng, depth=3):
    size = range(rng.randrange(4))
    match rng.randrange(7 if depth else 4):
        case 0:
            return rng.choice([None, True, False])
        case 1:
            return rng.randrange(-3, 1000)
        case 2:
            return rng.randrange(1000) + rng.choice([0.5, 0.1, 1 / 3])
        case 3:
            return random_text(rng)
        case 4:
            return [random_value(rng, depth - 1) for _ in size]
        case _:
            return {random_text(rng): random_value(rng, depth - 1) for _ in size}


def spell(rng, value):
    """The same JSON value, with any layout, key order, escapes and number spelling."""
    if isinstance(value, dict):
        pairs = rng.sample(list(value.items()), len(value))
        text = "{" + ",".join(f"{spell(rng, k)}:{spell(rng, v)}" for k, v in pairs) + "}"
    elif isinstance(value, list):
        text = "[" + ",".join(spell(rng, each) for each in value) + "]"
    elif type(value) in (int, float):
        text = rng.choice([repr(value), f"{float(value)}00", f"{value:.17E}"])
    else:
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
        text = text.replace("/", rng.choice(["/", "\\/", "\\u002F"]))
    return rng.choice(["", " ", "\r\n\t"]) + text + rng.choice(["", " "])


@pytest.mark.parametrize(
    ("url", "body"),
    [(CHAT, chat("A")), (GENERATE, gemini("A")), (EMBED, {"model": "m", "input": "a"})],
)
@pytest.mark.parametrize("seed", range(3))
def test_bodies_have_one_fingerprint_exactly_if_they_are_one_value(url, body, seed):
    rng = random.Random(seed)
    values = {}
    for _ in range(500):
        varied = body | {"extra": random_value(rng)}
        (found,) = {of(spell(rng, varied), url) for _ in range(3)}
        value = json.dumps(varied, sort_keys=True)
        assert values.setdefault(found, value) == value
    assert len(values) == len(set(values.values())) > 200
