"""What guards against Kafka's losses must cost nothing when there are none."""

from carpool.schemas.stored.cache import MIN_STAY_S
from carpool.streams.core.flights.children import RESEND_AFTER_S
from tests.rigs.cluster import CHAT, chat
from tests.simulation.driver import Driver


def test_a_checkpoint_during_the_check_of_a_log_is_not_taken_for_a_loss():
    driver = Driver()
    for number in range(20):
        driver.submit(f"Why {number}?")
    (worker,) = driver.workers
    partition = worker.partitions[0]
    surviving = list(partition.position.landmarks)
    worker.checkpoint()
    partition.rewind(surviving, 0, driver.now)
    driver.settle()

    assert not driver.warnings and not driver.dead_letters()


def test_a_checkpoint_during_the_check_of_a_log_hides_no_loss():
    driver = Driver()
    for number in range(20):
        driver.submit(f"Why {number}?")
    (worker,) = driver.workers
    partition = worker.partitions[0]
    read = list(partition.position.landmarks)
    worker.checkpoint()
    surviving = read[: len(partition.position.landmarks)]
    partition.rewind(surviving, 0, driver.now)

    assert partition.position.next_offset == surviving[-1].offset + 1 < 20


def test_a_job_whose_child_is_parked_during_a_move_is_paid_for_once():
    driver = Driver(memory=100_000)

    def queue(name):
        for number in range(30):
            driver.submit(chat(f"{name} {number}", temperature=1), timeout_s=86_000)

    queue("before")
    job = driver.submit(chat("the job", temperature=1), job="j")
    queue("after")
    driver.workers[0].checkpoint()
    driver.move()
    driver.advance(3)
    for _ in range(30):
        driver.answer()
        driver.advance(MIN_STAY_S + 1)
        driver.workers[-1].context.store.cache.expire(driver.now)

    assert job.outcome == "called"
    assert len(driver.calls) == len({each.call.plan.body for each in driver.calls}) == 61


def test_a_job_whose_child_was_really_lost_is_still_answered():
    driver = Driver()
    job = driver.write({"url": CHAT, "body": chat("the job", temperature=1), "job": "j"})
    (worker,) = driver.workers
    worker.warm_up()
    worker.read(0)
    worker.checkpoint()
    driver.cut(driver.topics.requests, 0, 1)
    driver.restart()
    for _ in range(2):
        driver.advance(RESEND_AFTER_S)
    driver.answer()

    assert job.outcome == "called" and len(driver.calls) == 1
