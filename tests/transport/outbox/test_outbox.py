"""Shared records take turns with the rest, and a flush still waits for them all."""

from carpool.transport.outbox import Outbox


async def test_others_pass_a_fan_out_but_a_stream_keeps_its_order(carpool):
    cluster = await carpool(gateways=0)
    topic, tail = cluster.topics.replies("default"), b"x" * 400_000
    await (outbox := Outbox(cluster.connection)).start()

    outbox.send(topic, 0, b"first", b"")
    for number in range(50):
        outbox.send_shared(topic, 0, b"%d" % number, b"", [tail], (), bulky=True, stream="s")
    outbox.send_shared(topic, 0, b"49", b"the ", [b"end"], (), bulky=False, stream="s")
    outbox.send(topic, 0, b"other", b"")
    assert outbox.size < 2 * len(tail)
    await outbox.flush()
    assert outbox.size == 0

    records = await cluster.records(topic)
    await outbox.close()
    assert [record.key for record in records[:2]] == [b"first", b"other"]
    assert [record.value for record in records if record.key == b"49"] == [tail, b"the end"]
    assert len(records) == outbox.ends[topic, 0] == 53
