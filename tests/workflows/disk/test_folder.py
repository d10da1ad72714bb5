"""The way to the broker that commands use."""

import pytest
from structlog.testing import capture_logs

from carpool.schemas.settings.kafka import Kafka
from carpool.workflows.disk.folder import connection_to


@pytest.mark.parametrize(
    ("protocol", "mechanism", "warnings"),
    [
        ("SASL_PLAINTEXT", "PLAIN", 1),
        ("SASL_PLAINTEXT", "SCRAM-SHA-512", 0),
        ("SASL_SSL", "PLAIN", 0),
        ("PLAINTEXT", "PLAIN", 0),
    ],
)
def test_commands_warn_of_a_password_in_the_clear(
    monkeypatch, tmp_path, protocol, mechanism, warnings
):
    monkeypatch.setenv("KAFKA_PASSWORD", "open-sesame")
    login = {"sasl_username": "ann", "sasl_password_env": "KAFKA_PASSWORD"}
    kafka = Kafka(security_protocol=protocol, sasl_mechanism=mechanism, **login)
    with capture_logs() as logs:
        connection_to("kafka.test:9092", kafka, tmp_path)
    assert sum("in the clear" in each["event"] for each in logs) == warnings
