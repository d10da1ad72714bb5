"""An embeddings answer reads the same however it is cut into chunks."""

import json

import pytest

from carpool.dispatch.batching.vectors import VectorReader
from carpool.schemas.dialects import resolve
from carpool.schemas.dialects.embedding import pack

VECTORS = [[(n - row) / 7 for n in range(64)] for row in range(3)]
# What looks like a vector within a string is none.
MODEL = f'a \\"{VECTORS[0]}\\'
OPENAI = {"model": MODEL, "data": [{"embedding": each, "shape": [64]} for each in VECTORS]}
GEMINI = {"embeddings": [{"values": each} for each in VECTORS]}


@pytest.mark.parametrize("step", [1, 7, 1000, 10**6])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("url", "answer"), [("/v1/embeddings", OPENAI), ("/v1/models/m:batchEmbedContents", GEMINI)]
)
def test_vectors_are_packed_as_they_arrive(url, answer, indent, step):
    text, reader = json.dumps(answer, indent=indent).encode(), VectorReader()
    for at in range(0, len(text), step):
        reader.feed(text[at : at + step])
    vectors, _, model = resolve(url).endpoint.vectors(reader.parse())
    assert (vectors, model) == ([*map(pack, VECTORS)], answer.get("model", ""))
    assert reader.size < len(text) * 0.7
