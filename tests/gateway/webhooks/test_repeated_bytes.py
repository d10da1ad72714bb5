"""A home-made sender can send the same bytes twice and mean it."""

import json

import pytest

from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import eventually
from tests.rigs.webhooks import SCHEMES, hook, signed


@pytest.fixture
def door(carpool, receiver):
    async def start(scheme):
        own = hook(entity="{{ payload.door }}", quiet_ms=0, callback_url=receiver.url)
        cluster = await carpool(webhooks={"w": own | SCHEMES[scheme]})

        async def send(state, id=None, door=1):
            body = json.dumps({"door": door, "text": state}).encode()
            headers = signed(scheme, body, id or "unused")
            headers.pop("idempotency-key", None)
            headers |= {"idempotency-key": id} if id else {}
            assert (await cluster.post("/webhooks/w", body, headers)).status == 202

        return cluster, send

    return start


@pytest.mark.parametrize(("scheme", "ids"), [("hmac", ""), ("hmac", "1234"), ("token", "")])
async def test_the_result_is_the_last_state(door, receiver, scheme, ids):
    cluster, send = await door(scheme)
    for count, state in enumerate(["open", "closed", "open"]):
        await send(state, ids[count : count + 1])
        await receiver.has(count + 1)
    await cluster.workers.pop().stop()
    await cluster.add_worker()
    await send("open", ids[3:])  # The same as the latest.
    if ids:
        await send("closed", ids[1])  # The same id as before.
    await send("locked")

    told = await receiver.has(4)
    assert [each.said for each in told] == [*map(answer_for, ["open", "closed", "open", "locked"])]
    assert len({each.id for each in told}) == 4


async def test_a_burst_that_ends_as_it_began_gives_that_state(carpool, receiver):
    own = hook(entity="{{ payload.door }}", quiet_ms=1000, callback_url=receiver.url)
    cluster = await carpool(webhooks={"w": own | SCHEMES["hmac"]})
    for state in ("open", "closed", "open"):
        body = json.dumps({"door": 1, "text": state}).encode()
        assert (await cluster.post("/webhooks/w", body, signed("hmac", body))).status == 202

    async def ends_open():
        return (await receiver.has(1))[-1].said == answer_for("open")

    await eventually(ends_open, 30)


async def test_githubs_equal_bytes_are_still_a_replay(door, receiver):
    _, send = await door("github")
    for count, state in enumerate(["open", "closed"]):
        await send(state, str(count))
        await receiver.has(count + 1)
    await send("open", "2")
    await send("locked", "3")

    told = await receiver.has(3)
    assert [each.said for each in told] == [*map(answer_for, ["open", "closed", "locked"])]
