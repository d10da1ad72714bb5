"""A gateway's own cache."""

import json
import time

from carpool.client.repeats import Repeats
from carpool.schemas.events import wire
from carpool.schemas.stored.control import Purge
from tests.rigs.cluster import CHAT, chat
from tests.simulation.driver import Driver


def test_a_reply_that_a_purge_overtook_is_not_kept():
    driver = Driver()
    driver.now = time.time()
    sent = driver.submit("Why?")
    driver.answer()
    plan = driver.planner.plan(wire.write_options({"url": CHAT}), json.dumps(chat("Why?")).encode())

    def is_kept(*heard):
        repeats = Repeats(2**20, lambda record: None)
        for message in heard:
            repeats.hear(message)
        repeats.keep(plan, sent.reply)
        return repeats.find(plan, "gateway", "r", "") is not None

    assert is_kept()
    assert not is_kept(Purge(at=driver.now + 1, tenant="default"))


def test_a_purge_takes_effect_without_a_sweep_of_the_cache():
    driver, repeats, checked = Driver(), Repeats(2**20, lambda record: None), []
    driver.now = time.time()
    options, plans = wire.write_options({"url": CHAT}), []
    for prompt in map(str, range(20)):
        sent = driver.submit(prompt)
        driver.answer()
        plans.append(driver.planner.plan(options, json.dumps(chat(prompt)).encode()))
        repeats.keep(plans[-1], sent.reply)

    class Watched(Purge):
        def covers(self, answer):
            checked.append(answer)
            return Purge.covers(self, answer)

    repeats.hear(Watched(at=driver.now + 1, tenant="other"))
    assert all(repeats.find(plan, "gateway", "r", "") for plan in plans)
    checked.clear()
    repeats.hear(Watched(at=driver.now + 1, tenant="default"))
    assert not checked
    assert not any(repeats.find(plan, "gateway", "r", "") for plan in plans)
