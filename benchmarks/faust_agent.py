"""The baseline: a plain Faust agent that does the least that a coalescer must, event by event.

It calls no provider, checks no deadline and keeps no audit.
"""

import hashlib
import os

import faust
import orjson

PREFIX, PARTITIONS = os.environ["PREFIX"], int(os.environ["PARTITIONS"])

app = faust.App(
    f"{PREFIX}.plain",
    broker=f"kafka://{os.environ['KAFKA']}",
    store="memory://",
    key_serializer="raw",
    value_serializer="raw",
    topic_partitions=PARTITIONS,
    topic_disable_leader=True,
    # Larger batches than Faust's defaults give, which is in its favour.
    producer_linger=0.02,
    producer_max_batch_size=2**18,
    web_bind="127.0.0.1",
)
requests = app.topic(f"{PREFIX}.requests")
replies = app.topic(f"{PREFIX}.replies.default")
flights = app.Table("flights", key_type=bytes, value_type=bytes)
ANSWER = orjson.Fragment(os.environ["ANSWER"])


@app.agent(requests)
async def answer(events):
    async for event in events:
        request = orjson.loads(event)
        canonical = orjson.dumps(request["body"], option=orjson.OPT_SORT_KEYS)
        key, caller = hashlib.sha256(canonical).digest(), request["caller"].encode()
        flights[key] = caller
        reply = {"v": 1, "id": request["id"], "status": "ok", "body": ANSWER}
        await replies.send(key=caller, value=orjson.dumps(reply))
        del flights[key]


if __name__ == "__main__":
    app.main()
