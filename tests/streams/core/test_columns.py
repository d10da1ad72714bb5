"""Many inputs in one record are still shared, stored and audited one by one."""

import pytest

from carpool.schemas.stored.column_audit import expanded
from carpool.schemas.stored.tally import Tally
from carpool.workflows.simulator import floats_for
from tests.simulation.calls import DIMENSIONS
from tests.simulation.driver import Driver


def alone(driver, text, **fields):
    return driver.submit({"model": "m", "input": text}, url="/v1/embeddings", **fields)


def billed(driver):
    return sorted(each.prompt for each in driver.calls if each)


def served(sent):
    """Also checks that each vector is its own text's."""
    rows, texts = sent.answer["data"], sent.event["body"]["input"]
    wanted = [floats_for(f"{sent.tenant} {text}", DIMENSIONS) for text in texts]
    assert [row["embedding"] for row in rows] == wanted
    return [row["served"] for row in rows]


@pytest.mark.parametrize("cache_ttl_s", [0, 120])
def test_an_input_is_called_for_once_however_it_comes(cache_ttl_s):
    driver = Driver(sharing={"cache_ttl_s": cache_ttl_s})
    before = alone(driver, "a")
    first = driver.submit_column(["a", "b", "b", "c"])
    second = driver.submit_column(["c", "d"])
    after = alone(driver, "d")
    driver.answer()
    assert billed(driver) == [*"abcd"]
    assert served(first) == ["joined", "called", "joined", "called"]
    assert served(second) == ["joined", "called"]
    assert (before.outcome, after.outcome) == ("called", "joined")


def test_tenants_share_no_input():
    driver = Driver(tenants={"a": {}, "b": {}})
    sent = [driver.submit_column(["x", "y"], tenant=name) for name in "ab"]
    driver.answer()
    assert [served(each) for each in sent] == [["called", "called"]] * 2


@pytest.mark.parametrize("cache_ttl_s", [0, 120])
def test_a_crash_repeats_only_the_calls_that_were_not_stored(cache_ttl_s):
    driver = Driver(sharing={"cache_ttl_s": cache_ttl_s})
    sent, (worker,) = driver.submit_column(["a", "b"]), driver.workers
    worker.calls.advance(worker.calls.running[0])
    driver.advance(0.3)
    worker.checkpoint()
    driver.restart()
    driver.answer()
    assert billed(driver) == [*"abb"] and served(sent) == ["called", "called"]


@pytest.mark.parametrize("cache_ttl_s", [0, 120])
def test_a_planned_move_repeats_no_call_and_does_not_wait_out_the_lease(cache_ttl_s):
    driver = Driver(sharing={"cache_ttl_s": cache_ttl_s})
    sent = driver.submit_column(["a", "b"])
    driver.move()
    driver.answer()
    assert billed(driver) == [*"ab"] and served(sent) == ["called", "called"]


def test_a_follower_calls_for_itself_once_its_leader_has_left():
    driver = Driver()
    (worker,) = driver.workers
    leader, follower = driver.write_column(["a", "b"]), driver.write_column(["b"], priority=9)
    worker.read(0)
    assert [call.priority for call in worker.calls.queued] == [5, 9]
    driver.send(kind="cancel", id=leader.event["id"])
    driver.answer()
    assert (leader.outcome, served(follower), billed(driver)) == ("cancelled", ["called"], ["b"])


def test_what_was_paid_for_is_kept_and_audited_though_its_caller_has_left():
    driver = Driver()
    driver.submit_column(["a", "b"], timeout_s=1)
    driver.advance(2)
    driver.answer()
    assert served(driver.submit_column(["a", "b"])) == ["cached", "cached"]
    records = [each for record in driver.audit() for each in expanded(record)]
    assert sum(len(each.attempts) for each in records) == 2


def test_an_input_that_fails_is_dead_lettered_alone_and_the_others_are_kept():
    driver = Driver()
    sent, (worker,) = driver.submit_column(["a", "b", "c"]), driver.workers
    worker.calls.advance(worker.calls.running[1], fails=True)
    driver.answer()
    (letter,) = driver.dead_letters()
    assert sent.outcome == "provider_error"
    assert '"input":["b"]' in letter.event and "column" not in letter.event
    assert letter.waiters[0].id == f"{sent.event['id']}#1/3"
    assert served(driver.submit_column(["a", "c"])) == ["cached", "cached"]


def test_a_columns_record_counts_as_those_of_its_inputs_do():
    driver = Driver()
    driver.submit_column(["a", "b"])
    driver.submit_column(["b", "c", "d"])
    driver.answer()
    driver.submit_column(["a", "d"])
    whole, by_input = Tally(), Tally()
    for record in driver.audit():
        whole.add(record)
        for each in expanded(record):
            by_input.add(each)
    assert whole.requests == by_input.requests == {"called": 4, "joined": 1, "cached": 2}
    assert (whole.calls, whole.avoided_tokens) == (by_input.calls, by_input.avoided_tokens)


@pytest.mark.parametrize(
    "fields",
    [
        {"share": "never"},
        {"idempotency_key": "k"},
        {"column": {"places": [0], "of": 5}},
        {"body": {"model": "m", "input": ["a", [1, 2]]}},
        {"body": {"model": "m", "input": ["a"] * 129}},
        {"url": "/v1/chat/completions"},
    ],
)
def test_a_column_that_carpool_would_not_write_is_refused(fields):
    driver = Driver()
    event = {"url": "/v1/embeddings", "body": {"model": "m", "input": ["a", "b"]}}
    sent = driver.send(**event | {"packed": "float", "column": {}} | fields)
    assert sent.outcome == "invalid_request" and not driver.calls
