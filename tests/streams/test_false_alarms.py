"""What guards against Kafka's losses must cost nothing when there are none."""

from tests.simulation.driver import Driver


def test_a_checkpoint_during_the_check_of_a_log_is_not_taken_for_a_loss():
    driver = Driver()
    for number in range(20):
        driver.submit(f"Why {number}?")
    (worker,) = driver.workers
    partition = worker.partitions[0]
    surviving = list(partition.landmarks)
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
    read = list(partition.landmarks)
    worker.checkpoint()
    surviving = read[: len(partition.landmarks)]
    partition.rewind(surviving, 0, driver.now)

    assert partition.position == surviving[-1].offset + 1 < 20
