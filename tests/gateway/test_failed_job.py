"""A job that ended before it had a flight has no fingerprint to compare a resubmission with."""

from tests.rigs.cluster import CHAT, chat


async def test_it_is_not_taken_for_another_request(carpool):
    cluster = await carpool()
    job = {"id": "a", "caller": "c", "url": CHAT, "body": chat("Why?"), "job": "j", "timeout_s": 0}
    await cluster.produce(job)
    await cluster.replies(1)

    headers = {"prefer": "respond-async", "idempotency-key": "j"}
    assert (await cluster.post(CHAT, chat("Why?"), headers)).status == 202
    assert (await cluster.get("/v1/jobs/j")).json["error"]["code"] == "expired"
