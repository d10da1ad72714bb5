"""The `kafka` fixture: the bootstrap address of a real broker that the whole run shares.

CARPOOL_TEST_KAFKA chooses it: unset for the embedded broker, `testcontainers` for one in Docker,
or `host:port` for one that is already running. Tests keep apart by using their own topic names.
"""

import os
from collections.abc import Iterator

import pytest

from carpool.transport.broker import Broker


@pytest.fixture(scope="session")
def kafka(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    choice = os.environ.get("CARPOOL_TEST_KAFKA")
    if not choice:
        with Broker(tmp_path_factory.mktemp("kafka"), auth=False, brief=True) as broker:
            yield broker.address
    elif choice == "testcontainers":
        from testcontainers.community.kafka import KafkaContainer

        # The embedded broker's settings that tests can tell from Kafka's defaults.
        container = KafkaContainer().with_kraft()
        container.with_env("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false")
        container.with_env("KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS", "1000")
        container.with_env("KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1")
        container.with_env("KAFKA_TRANSACTION_STATE_LOG_MIN_ISR", "1")
        with container:
            yield container.get_bootstrap_server()
    elif ":" in choice:
        yield choice
    else:
        pytest.exit(f"CARPOOL_TEST_KAFKA must be testcontainers or host:port, not {choice!r}", 4)
