"""Gathering vectors in steps gives the bytes that gathering at once does."""

import json
import random
from array import array

import msgspec
import pytest

from carpool.schemas.dialects.embedding import Vector
from carpool.schemas.events import wire
from carpool.schemas.planning import embeddings
from tests.schemas.planning import EMBED, EMBED_CONTENT, plan

COUNT = 100
TEXT = {"content": {"parts": [{"text": "a"}]}}


def reply_of(width):
    packed = array("f", (random.gauss(0, 0.02) for _ in range(width))).tobytes()
    body = msgspec.Raw(wire.encode(Vector(packed, tokens=2, model="m\0")))
    return wire.WireReply(v=1, id="", caller="", status="ok", served="called", body=body)


def run(planned, replies):
    pieces = []
    steps = embeddings.gather_in_steps(planned, replies, pieces.append)
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value, pieces


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (EMBED, {"model": "m", "input": ["a"] * COUNT}),
        (EMBED, {"model": "m", "input": ["a"] * COUNT, "encoding_format": "base64"}),
        (EMBED_CONTENT.replace("embedContent", "batchEmbedContents"), {"requests": [TEXT] * COUNT}),
        (EMBED_CONTENT, TEXT),
    ],
)
def test_the_pieces_make_the_whole_answer(url, body):
    planned = plan(body, url)
    replies = [reply_of(3072) for _ in range(planned.inputs)]
    reply, pieces = run(planned, replies)

    assert reply.status == "ok"
    assert max(map(len, pieces)) < 2 * 2**20
    assert (b"".join(pieces) == embeddings.gather(planned, replies).content) is True


def test_floats_are_exact():
    replies = [reply_of(3072), reply_of(3072)]
    _, pieces = run(plan({"model": "m", "input": ["a", "b"]}, EMBED), replies)
    sent = [row["embedding"] for row in json.loads(b"".join(pieces))["data"]]
    assert sent == [array("f", embeddings.vector_of(each).packed).tolist() for each in replies]


def test_vectors_of_two_widths_fail_before_anything_is_written():
    reply, pieces = run(
        plan({"model": "m", "input": ["a", "b"]}, EMBED), [reply_of(4), reply_of(8)]
    )
    assert (reply.error, pieces) == (embeddings.MIXED, [])
