"""The splitter gives the same events wherever the network cuts a stream."""

import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.schemas.bodies.sse import Array, Splitter, data_of

fuzz = settings(deadline=None, max_examples=200)
noise = st.lists(st.sampled_from([b"\n", b"\r", b"data:", b":", b"{"]) | st.binary(max_size=3))
cuts = st.lists(st.integers(0, 200))


def chunks_of(stream, cuts):
    return [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


@fuzz
@given(noise.map(b"".join), cuts)
def test_any_bytes_are_split_alike_and_none_is_lost(stream, cuts):
    splitter = Splitter()
    events = [event for chunk in chunks_of(stream, cuts) for event in splitter.feed(chunk)]

    assert events == Splitter().feed(stream)
    assert b"".join(events) + splitter.rest == stream
    assert all(len(data_of(event)) < len(event) for event in events)


@fuzz
@given(
    st.lists(st.dictionaries(st.text(), st.text(), max_size=2), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["data:", "data: "]),
    st.sampled_from([None, 1]),
    cuts,
)
def test_payloads_survive_every_way_of_framing_them(payloads, end, field, indent, cuts):
    lines = []
    for payload in payloads:
        data = json.dumps(payload, ensure_ascii=False, indent=indent).split("\n")
        lines += [": keep-alive", "", "event: chunk", *(field + line for line in data), ""]
    array = Array()
    items = map(array.feed, chunks_of((end.join(lines) + end).encode(), cuts))

    assert json.loads(b"".join(items) + array.END) == payloads
