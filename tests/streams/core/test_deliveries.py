"""The worker's rules for deliveries, on the real core with a moved clock."""

import json
import random

import pytest

from carpool.schemas.settings.fields import DAY_S
from tests.rigs.cluster import chat
from tests.rigs.webhooks import hook
from tests.simulation.driver import Driver


class Hooked(Driver):
    """Each delivery's prompt is its id, unless it is given another."""

    def __init__(self, callback=None, **values):
        own = hook(quiet_ms=500, max_wait_ms=5000, callback_url="http://127.0.0.1/")
        super().__init__(webhooks={"w": own | (callback or {})}, **values)

    def write_delivery(self, id, entity="e", prompt=None, **source):
        source = {"webhook": "w", "delivery": id, "entity": entity} | source
        event = {"id": id, "caller": "webhook:w", "url": "/v1/chat/completions", "source": source}
        return self.write(event | {"body": chat(prompt or id)})

    def deliver(self, *args, **source):
        sent = self.write_delivery(*args, **source)
        self.settle()
        return sent

    def land(self, fails=False):
        self.advance(0.5)
        self.answer(fails)

    def call_back(self, failure=""):
        while (worker := self.workers[-1]).callbacks:
            worker.call_back(failure)
        self.settle()

    def finish(self):
        self.land()
        self.call_back()

    def crash(self):
        self.workers[-1].checkpoint()
        self.restart()

    @property
    def asked(self):
        return [call.prompt for call in self.calls]

    @property
    def told(self):
        return [json.loads(each.payload)["source"]["delivery"] for each in self.called_back]

    def ended(self, result):
        found = (each for record in self.audit() for each in record.requests)
        return [each.id for each in found if (each.caller, each.result) == ("webhook:w", result)]


@pytest.fixture
def driver():
    driver = Hooked()
    yield driver
    assert driver.workers[-1].context.memory.total == 0
    assert not driver.workers[-1].partitions[0].deliveries.entities


def test_a_burst_settles_after_quiet_and_its_latest_event_wins(driver):
    for id in "abc":
        driver.deliver(id)
        driver.advance(0.4)
    assert driver.asked == []
    driver.finish()

    assert driver.asked == driver.told == driver.ended("called") == ["c"]
    assert driver.ended("superseded") == ["a", "b"]


def test_a_burst_that_never_settles_is_served_at_the_longest_wait(driver):
    for number in range(21):
        driver.deliver(str(number))
        driver.advance(0.25)
    assert driver.asked == ["19"]
    driver.finish()
    driver.finish()
    assert driver.told == ["19", "20"]


def test_a_redelivery_is_dropped_for_days_and_through_restarts(driver):
    driver.deliver("a")
    driver.finish()
    driver.crash()
    driver.advance(3.9 * DAY_S)
    driver.deliver("a", prompt="the same delivery, spelled another way")
    driver.finish()
    assert driver.asked == driver.told == driver.ended("duplicate") == ["a"]

    driver.advance(0.2 * DAY_S)
    driver.deliver("a")
    driver.finish()
    assert driver.told == ["a", "a"]


def test_a_version_decides_within_a_burst_and_long_after_it(driver):
    driver.deliver("ten", version=10)
    driver.deliver("nine", version=9.5)
    driver.finish()
    driver.crash()
    driver.deliver("two", version=2)
    driver.finish()
    driver.deliver("ten again", version=10)
    driver.finish()

    assert driver.asked == driver.told == ["ten", "ten again"]
    assert driver.ended("superseded") == ["nine", "two"]


def test_events_that_render_one_request_share_a_call_and_each_get_the_result(driver):
    for id, entity in (("a", "first"), ("b", "second"), ("c", None)):
        driver.deliver(id, entity, prompt="same")
    driver.finish()
    assert driver.asked == ["same"]
    assert sorted(driver.told) == ["a", "b", "c"]


def test_a_newer_result_waits_for_a_callback_on_its_way_but_its_call_does_not(driver):
    driver.deliver("old")
    driver.land()
    newer = driver.deliver("new")
    driver.land()
    assert newer.outcome == "called"
    assert len(driver.workers[-1].callbacks) == 1
    driver.call_back()
    assert driver.told == ["old", "new"]


@pytest.mark.parametrize("crash", [False, True])
def test_an_older_callback_is_not_retried_after_a_newer_result(driver, crash):
    driver.deliver("old")
    driver.land()
    driver.call_back("HTTP 500")
    driver.workers[-1].checkpoint()
    driver.deliver("new")
    driver.land()
    driver.call_back("HTTP 500")
    if crash:
        driver.restart()
    for _ in range(5):
        driver.advance(60)
        driver.call_back()
    assert driver.told == ["new"]


def test_callbacks_back_off_through_restarts_under_one_id_and_end_as_a_dead_letter(driver):
    driver.deliver("a")
    driver.land()
    began, tries = driver.now, []
    while not driver.dead_letters():
        (callback,) = driver.workers[-1].callbacks
        tries.append((driver.now - began, callback.id, callback.payload))
        driver.call_back("HTTP 500")
        if len(tries) % 50 == 5:
            driver.crash()
        while not driver.workers[-1].callbacks and not driver.dead_letters():
            driver.advance(max(0.5, min((driver.now - began) / 4, 300)))

    assert len({each[1:] for each in tries}) == 1
    assert 5 < sum(each[0] < 60 for each in tries) < 15
    assert len(tries) < 200
    assert DAY_S <= tries[-1][0] <= DAY_S + 900
    (letter,) = driver.dead_letters()
    assert (letter.kind, driver.asked) == ("callback", ["a"])
    assert "HTTP 500" in letter.reason.message


def test_a_try_that_a_rebalance_put_off_does_not_count_as_the_last():
    driver = Hooked({"callback_retry_s": 1})
    driver.deliver("a")
    driver.land()
    driver.advance(2)
    driver.call_back("put off")
    driver.advance(2)
    driver.call_back()
    assert (driver.told, driver.dead_letters()) == (["a"], [])


def test_a_failure_is_told_and_dead_lettered_and_can_be_redriven(driver):
    driver.deliver("a")
    driver.land(fails=True)
    (letter,) = driver.dead_letters()
    # While the failure's own callback is still on its way.
    driver.deliver("a", redrive_of=letter.offset)
    driver.finish()

    assert (letter.kind, json.loads(letter.event)["body"]) == ("webhook", chat("a"))
    assert [json.loads(each.payload)["status"] for each in driver.called_back] == ["error", "ok"]
    assert len({each.id for each in driver.called_back}) == 2
    assert driver.ended("error") == ["a"]


def test_a_redrive_never_follows_a_newer_result(driver):
    driver.deliver("old")
    driver.land(fails=True)
    driver.deliver("new")
    driver.finish()
    driver.deliver("old", redrive_of=driver.dead_letters()[0].offset)
    driver.finish()
    assert driver.asked == driver.told == ["old", "new"]


def test_a_delivery_past_its_deadline_costs_no_call(driver):
    sent = driver.write_delivery("a")
    driver.advance(DAY_S + 1)
    driver.finish()
    assert (sent.outcome, driver.asked, len(driver.dead_letters())) == ("expired", [], 1)


def test_deliveries_past_a_flights_waiters_wait_their_turn():
    driver = Hooked(sharing={"max_waiters": 2})
    for id in "abcde":
        driver.deliver(id, None, prompt="same")
    driver.finish()
    driver.advance(5)
    driver.call_back()
    assert (sorted(driver.told), driver.asked) == (list("abcde"), ["same"])


@pytest.mark.parametrize("parked_by", ["warm-up", "memory"])
def test_a_redelivery_cannot_overtake_parked_events(driver, parked_by):
    driver.workers.clear()
    worker = driver.new_worker()
    worker.take_over(0, warm=parked_by != "warm-up")
    worker.context.memory.max_bytes = 0
    driver.write_delivery("a")
    driver.write_delivery("b")
    worker.read(0)
    worker.warm_up()
    worker.context.memory.max_bytes = driver.memory
    driver.deliver("a")
    driver.finish()
    assert driver.asked == driver.told == ["b"]


@pytest.mark.parametrize("seed", range(40))
def test_through_random_crashes_results_keep_their_order_and_end_on_the_latest(seed):
    rng = random.Random(seed)
    driver, sent = Hooked(partitions=2, memory=rng.choice([30_000, 2**28])), []

    def deliver():
        if not sent or rng.random() < 0.7:
            sent.append((str(len(sent)), rng.choice("xyz")))
            driver.write_delivery(*sent[-1])
        else:
            driver.write_delivery(*rng.choice(sent))

    def call_back():
        if driver.workers[-1].callbacks:
            driver.workers[-1].call_back(rng.choice(["", "HTTP 500"]))

    def checkpoint():
        driver.workers[-1].checkpoint()

    def crash_with_writes_unsent():
        worker = driver.workers[-1]
        for number in driver.numbers:
            worker.read(number)
        worker.tick()
        driver.restart()

    steps = [deliver, call_back, driver.land] * 3
    steps += [driver.settle, driver.answer, checkpoint, crash_with_writes_unsent, driver.move]
    for step in [deliver, *rng.choices(steps, k=120)]:
        step()
        del driver.workers[:-1]
    for _ in range(8):
        driver.advance(60)
        driver.finish()

    replies = driver.log.all(driver.topics.replies("default"))
    for payloads in ([each.payload for each in driver.called_back], [r.value for r in replies]):
        results = [json.loads(each) for each in payloads]
        assert all(each["body"]["prompt"] == each["source"]["delivery"] for each in results)
        for entity, latest in {entity: int(id) for id, entity in sent}.items():
            own = [int(each["id"]) for each in results if each["source"]["entity"] == entity]
            assert own == sorted(own)
            assert own[-1] == latest
            sources = [each["source"] for each in results if each["source"]["entity"] == entity]
            ranked = sorted({(each["sequence"], int(each["delivery"])) for each in sources})
            assert [id for _, id in ranked] == sorted(set(own))
    assert driver.workers[-1].context.memory.total == 0
