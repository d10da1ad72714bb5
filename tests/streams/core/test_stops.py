"""An operator's cancel, which the workers hear at different times."""

import pytest

from carpool.schemas.stored.control import Cancel, Cluster
from carpool.streams.core.flights.children import RESEND_AFTER_S
from tests.rigs.cluster import chat
from tests.simulation.driver import Driver


def hear(driver, *cancels):
    (worker,), cluster = driver.workers, Cluster()
    cluster.cancels.update({each.whose: each for each in cancels})
    worker.context.stops.update(cluster, driver.settings)
    for partition in worker.partitions.values():
        partition.apply_stops(driver.now)


@pytest.mark.parametrize("ticket", [{"job": "j"}, {"idempotency_key": "k"}])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_ticket_ends_though_its_child_heard_of_the_cancel_first(monkeypatch, ticket, temperature):
    driver = Driver()
    with monkeypatch.context() as patch:
        patch.setattr(driver.workers[0].calls, "start", lambda call: None)  # The route is busy.
        sent = driver.submit(chat("queued", temperature=temperature), **ticket)
        driver.advance(1)
        cancel = Cancel(at=driver.now, tenant="default")
        hear(driver, cancel)
        hear(driver)  # The ticket's worker is behind, and reads the child's reply first.
        driver.settle()
        hear(driver, cancel)
        for _ in range(5):
            driver.advance(RESEND_AFTER_S)
    driver.settle()
    assert sent.outcome == "cancelled"
    assert driver.calls == []
