"""Long answers are held once, in memory or on disk, and never mixed."""

import json

import pytest
from msgspec import Raw

from carpool.client.exchange import Arrival, Exchange
from carpool.client.spool import Spools
from carpool.schemas.events import wire

LONG = 2 * wire.WHOLE_BYTES


def arrivals(letter, attempt="a"):
    body = Raw(json.dumps("x" * LONG + letter).encode())
    reply = wire.WireReply(v=1, id="", caller="", status="ok", attempt=attempt, body=body)
    return [
        Arrival(wire.read_reply(wire.address("", "", tail)))
        for tail in wire.encode_unaddressed(reply)
    ]


def receive(spools, letter):
    exchange = Exchange(count=1, spools=spools)
    for arrival in arrivals(letter):
        exchange.add(0, arrival)
    return exchange.failure or exchange.replies[0]


async def test_waiters_that_are_answered_apart_share_one_copy():
    spools = Spools(10 * LONG)
    replies = [receive(spools, "A") for _ in range(5)]
    assert spools.used == replies[0].size
    replies.clear()
    assert spools.used == 0


@pytest.mark.parametrize("max_bytes", [0, 10 * LONG])
async def test_two_answers_from_one_attempt_are_kept_apart(max_bytes):
    spools = Spools(max_bytes)
    replies = [receive(spools, letter) for letter in "ABA"]
    assert [json.loads(each.content)[LONG:] for each in replies] == ["A", "B", "A"]
    assert spools.used <= max_bytes


async def test_with_no_room_anywhere_the_caller_is_told_to_come_back(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert receive(Spools(0), "A").error.code == "unavailable"
