"""An event of millions of tiny values is refused without being parsed."""

from tests.rigs.cluster import CHAT, chat
from tests.rigs.memory import linux_only, peak_mb


@linux_only
async def test_floods_are_refused_within_a_workers_memory(carpool):
    cluster = await carpool(gateways=0, processes=True, worker={"memory_mb": 320})
    start = b'{"id":"%b","caller":"c","url":"/v1/chat/completions",'
    body = b'"body":{"model":"sim-chat","messages":[%b1]}}'
    floods = {
        b"floats": body % (b"1e20," * 6_000_000),
        b"arrays": body % (b"[]," * 10_000_000),
        b"keys": b"".join(b'"%d":1,' % n for n in range(2_500_000)) + body % b"",
    }
    for name, rest in floods.items():
        await cluster.produce(start % name + rest)
    await cluster.produce({"id": "honest", "caller": "c", "url": CHAT, "body": chat("A")})

    replies = await cluster.replies(len(floods) + 1)
    outcomes = {each["id"]: each.get("error", {}).get("code") for each in replies}
    assert outcomes == dict.fromkeys(("floats", "arrays", "keys"), "too_large") | {"honest": None}
    assert peak_mb(cluster.workers[0]) < 320
