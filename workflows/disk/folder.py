"""Where things are in the data folder, and the way to the broker that runs in it."""

from __future__ import annotations

from pathlib import Path

import structlog

from ...schemas.settings.kafka import Kafka
from ...transport.broker import running_address
from ...transport.connection import Connection

log = structlog.get_logger()


def broker_folder(data_dir: Path) -> Path:
    return data_dir / "kafka"


def topics_folder(data_dir: Path) -> Path:
    return broker_folder(data_dir) / "topics"


def may_have_topics(kafka: Kafka, data_dir: Path) -> bool:
    """If not, a broker would take a while to start, and have nothing to tell."""
    return bool(kafka.bootstrap_servers) or broker_folder(data_dir).is_dir()


def known_address(kafka: Kafka, data_dir: Path) -> str | None:
    """The configured cluster's, or else that of the folder's broker if it is running."""
    return kafka.bootstrap_servers or running_address(broker_folder(data_dir))


def connection_to(address: str, kafka: Kafka, data_dir: Path) -> Connection:
    # aiokafka says so too, but commands show its log only when debugging.
    if (kafka.security_protocol, kafka.sasl_mechanism) == ("SASL_PLAINTEXT", "PLAIN"):
        log.warning("Kafka's password is sent in the clear: use SASL_SSL", address=address)
    own = kafka.model_copy(update={"bootstrap_servers": address})
    return Connection(own, broker_folder=broker_folder(data_dir))
