"""The rules of flights, on the real core with a moved clock."""

import pytest

from tests.rigs.cluster import CHAT, chat
from tests.simulation.driver import Driver

ACT = {"model": "m", "input": "Order it", "conversation": "c"}


@pytest.fixture
def driver():
    return Driver(partitions=3)


def test_duplicates_share_one_call_and_then_its_cached_answer(driver):
    first, second = driver.submit("Why?"), driver.submit("Why?")
    assert first.reply is None
    driver.answer()
    third = driver.submit("Why?")

    assert [each.outcome for each in (first, second, third)] == ["called", "joined", "cached"]
    assert first.answer == second.answer == third.answer
    assert len(driver.calls) == 1


def test_the_cache_ends_on_time_and_a_caller_may_accept_less(driver):
    driver.submit("Why?")
    driver.answer()
    driver.advance(119)
    assert driver.submit("Why?").outcome == "cached"
    driver.advance(2)
    assert driver.submit("Why?").outcome is None
    driver.answer()
    driver.advance(10)
    assert driver.submit("Why?", cache_ttl_s=5).outcome is None
    assert len(driver.calls) == 3


def test_refresh_calls_again_and_replaces_the_answer(driver):
    driver.submit("Why?")
    driver.answer()
    driver.submit("Why?", refresh=True)
    driver.answer()
    assert driver.submit("Why?").answer["call"] == 2


def test_a_failure_reaches_every_waiter_and_is_not_cached(driver):
    waiters = [driver.submit("Why?") for _ in range(20)]
    driver.answer(fails=True)
    assert {each.outcome for each in waiters} == {"provider_error"}
    assert len(driver.dead_letters()[0].waiters) == 20
    assert driver.submit("Why?").outcome is None


def test_the_window_holds_the_call_back():
    driver = Driver(sharing={"window_ms": 250})
    driver.submit("Why?")
    driver.advance(0.24)
    assert not driver.calls
    driver.advance(0.02)
    assert len(driver.calls) == 1


def test_each_waiter_has_its_own_deadline(driver):
    hasty, patient = driver.submit("Why?", timeout_s=0.1), driver.submit("Why?", timeout_s=5)
    driver.advance(0.09)
    assert hasty.outcome is None
    driver.advance(0.02)
    assert hasty.outcome == "expired"
    later = driver.submit("Why?")
    driver.answer()

    assert [reply.content for _, reply in hasty.replies] == [b""]
    assert patient.answer == later.answer
    assert len(driver.calls) == 1


def test_a_request_that_arrives_expired_costs_no_call(driver):
    assert driver.submit("Why?", deadline="2020-01-01T00:00:00Z").outcome == "expired"
    assert not driver.calls


def test_a_call_that_everyone_left_finishes_into_the_cache(driver):
    driver.submit("Why?", timeout_s=1)
    driver.advance(2)
    driver.answer()
    assert driver.submit("Why?").outcome == "cached"


def test_a_cancel_withdraws_only_its_own_request(driver):
    leaving, staying = driver.submit("Why?", id="a"), driver.submit("Why?", id="b")
    driver.send(kind="cancel", id="b", caller="someone else")
    driver.send(kind="cancel", id="a")
    driver.answer()
    assert (leaving.outcome, staying.outcome) == ("cancelled", "joined")


def test_past_the_cap_the_lowest_priority_is_shed():
    driver = Driver(sharing={"max_waiters": 2})
    waiters = [driver.submit("Why?", priority=priority) for priority in (5, 1, 9, 0)]
    driver.answer()
    assert [each.outcome for each in waiters] == ["called", "shed", "joined", "shed"]
    assert waiters[1].reply.error.retry_after_s


def test_an_id_used_again_for_another_body_is_another_request(driver):
    sent = driver.submit("One", id="same")
    driver.submit("Two", id="same")
    driver.answer()
    assert len({reply.content for _, reply in sent.replies}) == 2


def test_ci_jobs_spread_over_ten_minutes_make_one_call(driver):
    jobs = []
    for _ in range(40):
        jobs.append(driver.submit(chat("Review", temperature=1), workload="ci"))
        driver.answer()
        driver.advance(15.4)
    assert {job.answer["call"] for job in jobs} == {1}


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"url": "/v1/nothing", "body": chat("x")}, "Unknown url"),
        ({"url": CHAT, "body": []}, "JSON object"),
        ({"url": CHAT, "body": {}}, "model"),
        ({"url": CHAT, "body": chat("x"), "v": 2}, "v:"),
        ({"url": CHAT, "body": chat("x"), "timeout": 1}, "timeout: unknown"),
        ({"url": CHAT, "body": chat("x"), "timeout_s": 1e9}, "retention"),
        ({"url": CHAT, "body": chat("x"), "deadline": "soon"}, "deadline"),
    ],
)
def test_a_malformed_event_is_refused_with_its_cause(driver, event, cause):
    bad, good = driver.send(**event), driver.submit("Why?")
    driver.answer()
    assert cause in bad.reply.error.message
    assert [letter.reason for letter in driver.dead_letters()] == [bad.reply.error]
    assert good.outcome == "called"


def test_a_new_worker_answers_from_the_table(driver):
    waiters = [driver.submit("Why?"), driver.submit("Why?"), driver.submit("x" * 10_000)]
    driver.workers[0].checkpoint()
    driver.restart()
    driver.answer()
    assert [each.outcome for each in waiters] == ["called", "joined", "called"]


def test_a_planned_move_repeats_no_call(driver):
    before = driver.submit("Why?")
    driver.move()
    after = driver.submit("Why?")
    driver.answer()
    assert before.answer == after.answer
    assert len(driver.calls) == 1


def test_a_state_changing_call_is_not_sent_again_after_a_crash(driver):
    sent = driver.submit(ACT, "/v1/responses")
    driver.restart()
    assert sent.outcome == "outcome_unknown"
    assert len(driver.calls) == 1


def test_a_state_changing_call_that_may_have_run_is_not_sent_again_under_its_key(driver):
    driver.submit(ACT, "/v1/responses", idempotency_key="k")
    driver.answer(fails=True)
    assert driver.submit(ACT, "/v1/responses", idempotency_key="k").outcome == "provider_error"
    assert len(driver.calls) == 1


def test_a_replaced_worker_cannot_release_a_call_that_its_successor_made():
    driver = Driver()
    sent = driver.write({"url": "/v1/responses", "body": ACT})
    (frozen,) = driver.workers
    frozen.read(0)
    frozen.checkpoint()
    driver.restart()  # Its successor makes the call.
    successors_rows = driver.log.table(0)

    frozen.calls.start(*frozen.calls.queued)
    frozen.hand_over(0)
    for key, value in successors_rows.items():
        driver.log.append(driver.topics.journal, 0, key, value, 0)
    driver.workers.clear()
    driver.new_worker().take_over(0)
    frozen.calls.advance(*frozen.calls.running)  # Its commit failed, so it gives the flight up.
    frozen.outbox.deliver_all()
    driver.advance(0)
    driver.advance(60)

    assert sent.outcome == "outcome_unknown"
    assert len(driver.calls) == 1


def test_an_idempotency_key_lasts_a_day_and_through_restarts(driver):
    body = chat("Why?", temperature=1)
    driver.submit(body, idempotency_key="k")
    driver.answer()
    driver.advance(86_000)
    driver.restart()
    assert driver.submit(body, idempotency_key="k").answer["call"] == 1
    assert driver.submit("Other", idempotency_key="k").outcome == "idempotency_conflict"
    driver.advance(500)
    assert driver.submit(body, idempotency_key="k").outcome is None


def test_a_retry_under_a_key_keeps_its_own_later_deadline(driver):
    body = chat("Why?", temperature=1)
    first = driver.submit(body, idempotency_key="k", timeout_s=600)
    driver.advance(590)
    retry = driver.submit(body, idempotency_key="k", timeout_s=600)
    driver.advance(20)
    driver.answer()
    assert (first.outcome, retry.answer["prompt"]) == ("expired", "Why?")


def test_an_alias_does_not_hide_that_a_model_reads_live_data():
    driver = Driver(aliases={"news": "some-model:online"})
    for _ in range(2):
        driver.submit(chat("What is new?", model="news"))
    assert len(driver.calls) == 2


def test_a_backlog_past_the_memory_bound_waits_in_kafka_and_holds_up_no_other_lane():
    driver = Driver(memory=300_000)
    backlog = [driver.submit(f"Bulk {number}") for number in range(200)]
    assert len(driver.calls) < 50
    driver.submit(chat("Urgent", model="other"))
    assert driver.calls[-1].prompt == "Urgent"

    driver.workers[0].checkpoint()
    driver.restart()
    for _ in range(20):
        driver.answer()
    assert [each.answer["prompt"] for each in backlog] == [f"Bulk {n}" for n in range(200)]
