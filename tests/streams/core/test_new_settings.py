"""Work that is resumed under other settings than it began with."""

from carpool.schemas.planning.planner import Planner
from tests.rigs.cluster import chat
from tests.simulation.driver import Driver


def test_waiters_part_ways_when_an_alias_moves():
    driver = Driver(partitions=3, aliases={"fast": "old"})
    sent = [driver.submit(chat("Why?", model=model)) for model in ("fast", "old")]
    driver.workers[0].checkpoint()

    driver.settings = driver.settings.model_copy(update={"aliases": {"fast": "new"}})
    driver.planner = Planner(driver.settings.policy())
    driver.restart()
    driver.answer()

    answered_by = [driver.calls[each.answer["call"] - 1].call.plan.lane.model for each in sent]
    assert answered_by == ["new", "old"]
