"""An input to embed has one fingerprint, whether it travels alone, with others or in a column."""

import random

import pytest

from carpool.client.columns import columns_of
from carpool.schemas.planning.embeddings import input_plans
from carpool.schemas.planning.inputs import inputs_of
from tests.schemas.planning import EMBED, plan, planner

BATCH_EMBED = "/v1beta/models/gemini-e:batchEmbedContents"
PLANNER = planner({"ignore_fields": ["x_trace"], "per_input_options": ["input_type"]})
WORDS = ["a", " ", "é", "e\u0301", "😀", '"', "\\", "\n", "\x00", "\u2028", "1", "[1]", "{}"]


def text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(1, 6)))


def some_of(rng, **fields):
    return dict(rng.sample(sorted(fields.items()), rng.randint(0, len(fields))))


def request(rng):
    """A URL, some inputs, and a function that makes a body for any of them."""
    count, kind = rng.randint(2, 12), rng.choice(["text", "tokens", "gemini"])
    if kind == "gemini":
        fields = some_of(rng, taskType="RETRIEVAL_DOCUMENT", outputDimensionality=8, title="é")
        parts = [[{"text": text(rng)} for _ in range(rng.randint(1, 2))] for _ in range(count)]
        contents = [some_of(rng, role="user") | {"parts": each} for each in parts]
        items = [{"model": "models/gemini-e", "content": each} | fields for each in contents]
        return BATCH_EMBED, items, lambda own: {"requests": own}
    fields = some_of(
        rng, dimensions=8, encoding_format="base64", user="u", x_trace="t", input_type="query"
    )
    items = [
        text(rng) if kind == "text" else rng.choices(range(9), k=rng.randint(1, 4))
        for _ in range(count)
    ]
    return EMBED, items, lambda own: {"model": "e", "input": own} | fields


@pytest.mark.parametrize("seed", range(60))
def test_a_columns_fingerprints_are_those_of_its_inputs_planned_alone(seed):
    url, items, body = request(random.Random(seed))
    alone = [plan(body([each]), url, by=PLANNER).fingerprint for each in items]

    whole = plan(body(items), url, by=PLANNER)
    inputs, in_columns = inputs_of(whole), {}
    for sent in columns_of(whole, inputs, range(len(items)), partitions=3, one_request=True):
        read = PLANNER.plan(sent.options, sent.body).column
        in_columns |= dict(zip(sent.indexes, read.fingerprints, strict=True))

    assert list(inputs.fingerprints) == alone
    assert [each.fingerprint for each in input_plans(PLANNER, whole)] == alone
    assert in_columns == dict(enumerate(alone))
    assert len(set(alone)) == len(set(map(repr, items)))
