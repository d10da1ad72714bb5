"""Vectors are kept for 30 days, but never served for a model that has changed under its name."""

import pytest

from carpool.schemas.dialects.embedding import pack, unpack
from carpool.schemas.settings.fields import DAY_S
from carpool.schemas.stored.results import read_result
from carpool.workflows.simulator import vector_for
from tests.simulation.calls import DIMENSIONS
from tests.simulation.driver import Driver

from .test_columns import alone

RETIRED = "the model has changed under its name, so its stored vectors are retired"


def another_model(text):
    return vector_for(f"new {text}", DIMENSIONS)


def embed(driver, texts, way):
    """Checks that every vector is today's, and returns how many inputs were paid for."""
    before = len(driver.calls)
    if way == "column":
        sent = [driver.submit_column(list(texts))]
    else:
        sent = [alone(driver, text) for text in texts]
    for _ in range(4):
        driver.answer()
    got = [row["embedding"] for each in sent for row in each.answer["data"]]
    wanted = [unpack(driver.model(f"default {text}")) for text in texts]
    assert got == [pytest.approx(each, rel=0.02) for each in wanted]
    return len(driver.calls) - before


@pytest.fixture(params=["column", "alone"])
def way(request):
    return request.param


def test_one_input_is_embedded_again_for_each_cache_time(way):
    driver = Driver()
    assert embed(driver, "abcdef", way) == 6
    for wait_s, paid in [(100, 0), (DAY_S, 1), (100, 0), (100, 1), (30 * DAY_S, 6)]:
        driver.advance(wait_s)
        assert embed(driver, "abcdef", way) == paid
    driver.advance(DAY_S)
    driver.restart()
    assert embed(driver, "abcdef", way) == 1
    assert RETIRED not in driver.warnings


def test_rounding_noise_is_no_change(way):
    driver = Driver()
    embed(driver, "abc", way)
    usual = driver.model
    driver.model = lambda text: pack([each * 1.01 for each in unpack(usual(text))])
    driver.advance(121)
    assert embed(driver, "abc", way) == 1


@pytest.mark.parametrize("model", [another_model, lambda text: vector_for(text, 3)])
def test_a_changed_model_has_its_vectors_retired_once(way, model):
    driver = Driver()
    embed(driver, "abcdef", way)
    driver.model = model
    driver.advance(121)
    assert embed(driver, "abc", way) == 3
    assert embed(driver, "abcdef", way) == 3
    assert driver.warnings.count(RETIRED) == 1
    assert len(driver.log.all(driver.topics.control)) == 1


def test_a_vector_from_after_the_change_does_not_vouch_for_those_before_it(way):
    driver = Driver()
    embed(driver, "old", way)
    driver.model = another_model
    driver.advance(10)
    embed(driver, "new", way)
    driver.advance(121)
    assert embed(driver, "new", way) == 1
    assert embed(driver, "old", way) == 3


def test_a_check_that_fails_serves_nothing_old(way):
    driver = Driver()
    embed(driver, "abc", way)
    driver.advance(121)
    sent = [alone(driver, "a"), driver.submit_column(["b", "c"])]
    for _ in range(2):
        driver.answer(fails=True)
    assert [each.outcome for each in sent] == ["provider_error"] * 2


def test_a_gateway_may_keep_a_vector_only_until_the_next_check_is_due():
    driver = Driver()
    first = alone(driver, "a")
    driver.answer()
    driver.advance(100)
    assert alone(driver, "a").reply.reusable_until == first.reply.answered_at + 120


@pytest.mark.parametrize(
    ("values", "wait_s", "paid"),
    [
        ({"sharing": {"cache_ttl_s": 0}}, 1, 3),
        ({"embedding_ttl_s": 0}, 1, 3),
        ({"embedding_ttl_s": 1000}, 1001, 3),
        ({"embedding_ttl_s": 1000, "sharing": {"cache_ttl_s": 0}}, 10, 0),
    ],
)
def test_settings_still_rule(way, values, wait_s, paid):
    route = {"base_url": "http://127.0.0.1/v1", "embedding_ttl_s": values.get("embedding_ttl_s")}
    driver = Driver(routes={"main": route}, sharing=values.get("sharing", {}))
    embed(driver, "abc", way)
    driver.advance(wait_s)
    assert embed(driver, "abc", way) == paid


def test_a_retired_vector_that_a_former_owner_stores_late_is_not_served(way):
    driver = Driver()
    embed(driver, "a", way)
    driver.advance(100)
    embed(driver, "b", "alone")
    late = driver.log.all(driver.topics.kept)[-1].value
    driver.model = another_model
    driver.advance(21)
    embed(driver, "a", way)
    driver.workers[0].context.store.add_answer(read_result(late), late, kept=True)
    assert embed(driver, "b", way) == 1
    assert embed(driver, "b", way) == 0
