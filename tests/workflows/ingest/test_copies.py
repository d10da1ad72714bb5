"""Splitting a request must not multiply it without bound."""

from tests.simulation.driver import Driver
from tests.workflows.ingest.rig import EMBEDDINGS


def test_a_large_field_is_not_copied_for_each_of_many_inputs():
    driver = Driver()
    body = {"model": "m", "input": [str(n) for n in range(400)], "user": "u" * 100_000}
    sent = driver.submit(body, EMBEDDINGS)
    written = sum(len(each.value) for each in driver.log.all(driver.topics.requests))
    assert (sent.outcome, written // 2**20) == ("too_large", 0)
