import pytest

from carpool.streams.core.state.journal import Journal

from .story import Story


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_the_promise_holds_through_faults(first):
    for seed in range(first, first + 50):
        try:
            Story(seed).run()
        except Exception as error:
            error.add_note(f"Run it again with: make simulate ARGS='{seed} 1'")
            raise


def test_a_replaced_worker_cannot_put_a_new_event_before_one_that_kafka_lost():
    story = Story(1277)
    story.run()
    assert {"freeze", "loss of carpool.requests"} <= story.happened


def test_a_seed_always_tells_the_same_story():
    first, second = Story(7), Story(7)
    first.run()
    second.run()
    assert first.driver.log.records == second.driver.log.records


def test_the_checks_find_the_loss_when_nothing_is_journalled(monkeypatch):
    monkeypatch.setattr(Journal, "checkpoint", lambda *_: [])
    with pytest.raises(AssertionError, match="no final reply"):
        for seed in range(100):
            Story(seed).run()
