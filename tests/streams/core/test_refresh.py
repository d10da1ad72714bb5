"""A replaced answer stays replaced."""

from tests.simulation.driver import Driver


def test_a_refresh_replaces_a_long_lived_answer_too():
    driver = Driver()
    driver.submit("Why?", workload="ci")
    driver.answer()
    driver.submit("Why?", refresh=True)
    driver.answer()
    assert driver.submit("Why?", workload="ci").answer["call"] == 2

    driver.advance(700)
    driver.workers[0].context.store.cache.expire(driver.now)
    later = driver.submit("Why?", workload="ci")
    driver.answer()
    assert later.answer["call"] != 1
