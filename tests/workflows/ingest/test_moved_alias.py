"""One answer never holds the vectors of two models."""

import asyncio

from carpool.schemas.planning.planner import Planner
from tests.rigs.cluster import eventually
from tests.simulation.driver import Driver
from tests.workflows.ingest.rig import EMBEDDINGS

ONE, BOTH = ({"model": "embed", "input": texts} for texts in (["a"], ["a", "b"]))


def test_from_plain_kafka():
    driver = Driver(aliases={"embed": "old"})
    driver.submit(ONE, EMBEDDINGS)
    driver.answer()
    sent = driver.submit(BOTH, EMBEDDINGS)
    driver.workers[0].checkpoint()

    driver.settings = driver.settings.model_copy(update={"aliases": {"embed": "new"}})
    driver.planner = Planner(driver.settings.policy())
    driver.restart()
    driver.answer()
    assert sent.outcome == "unavailable"

    again = driver.submit(BOTH, EMBEDDINGS)
    driver.answer()
    assert len(again.answer["data"]) == 2


async def test_through_the_gateway(carpool, provider):
    cluster = await carpool(aliases={"embed": "sim-embed"})
    assert (await cluster.post(EMBEDDINGS, ONE)).status == 200
    await cluster.workers.pop().stop()
    asking = asyncio.create_task(cluster.post(EMBEDDINGS, BOTH))

    async def is_written():
        return len(await cluster.records(cluster.topics.requests)) >= 2

    await eventually(is_written)
    cluster.configure(aliases={"embed": "text-embedding-3-small"})
    await cluster.add_worker()
    # The gateway's copy of the first vector is the old model's, so it must not be used.
    assert (await asking).status == 200
    inputs = sum(
        len(call.inputs) for call in provider.calls if call.model == "text-embedding-3-small"
    )
    assert inputs == 2
