"""The journal loses its end, and new rows take those offsets."""

from tests.simulation.driver import Driver


def test_a_crash_before_the_next_commit_does_not_hide_the_loss():
    driver = Driver()
    sent = [driver.submit("First?"), driver.submit("Second?")]
    driver.workers.pop().checkpoint()
    journal = driver.log.records[driver.topics.journal, 0]
    driver.cut(driver.topics.journal, partition=0, count=len(journal))

    heir = driver.new_worker()
    heir.take_over(0)
    heir.read(0, count=1)
    while not journal:
        heir.step_checkpoint()
        heir.outbox.deliver_all()
    driver.restart()
    driver.advance(1)
    driver.answer()

    assert [each.reply and each.reply.status for each in sent] == ["ok", "ok"]
