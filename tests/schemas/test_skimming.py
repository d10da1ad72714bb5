"""Finding who sent an event without parsing it."""

import json

import pytest

from carpool.schemas.errors import Refusal
from carpool.schemas.events import skimming

SENDER = {"id": 'a"1', "caller": "c", "tenant": "t"}
LARGE = {"id": "not the sender's", "values": [[]] * 100_000}


def test_the_start_of_an_event_names_its_sender():
    event = json.dumps({"files": ["id", "{"], "source": {"id": "x"}, **SENDER, "body": LARGE})
    assert skimming.sender_fields(event.encode()[:1000]) == SENDER
    assert skimming.sender_fields(b'{"body":"\\"id\\":\\"x\\", and so on') == {}


@pytest.mark.parametrize(
    ("event", "sender"),
    [
        ({"body": LARGE, **SENDER}, SENDER),
        ({**SENDER, "body": LARGE | {"temperature": float("nan")}}, SENDER),
        (SENDER | {"tenant": LARGE}, SENDER | {"tenant": ""}),
    ],
    ids=["after the body", "nearly JSON", "itself huge"],
)
def test_a_large_event_is_shortened_to_its_sender(event, sender):
    assert json.loads(skimming.shortened(json.dumps(event).encode())) == sender


def test_only_the_body_may_be_large():
    flood = dict.fromkeys(map(str, range(200_000)), 0)
    skimming.check_options(json.dumps(SENDER | {"body": flood}).encode())
    with pytest.raises(Refusal, match="beside the body"):
        skimming.check_options(json.dumps(SENDER | flood).encode())
