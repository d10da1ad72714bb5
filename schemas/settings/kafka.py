"""`[kafka]`: the cluster, how to reach it, and what Carpool keeps on it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .fields import Count, Label, Positive, Variable
from .policy import (
    Section,
)

_BROKER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w-]+(\.[\w-]+)*\.?)(:[0-6]?\d{1,4})?")


def _brokers(addresses: str) -> str:
    if not all(_BROKER.fullmatch(each.strip()) for each in addresses.split(",")):
        raise ValueError("must be host:port, or several with commas between")
    return addresses


Brokers = Annotated[str, AfterValidator(_brokers)]


class Kafka(Section):
    bootstrap_servers: Brokers | None = Field(
        default=None, description="Absent: the embedded broker."
    )
    topic_prefix: Label = Field(
        default="carpool", description="Begins the topics' and the group's names."
    )
    partitions: Count = Field(default=16, description="Fixed once the topics exist.")
    replication_factor: Count | None = Field(
        default=None, description="For new topics. Absent: 3, or every broker if there are fewer."
    )
    create_topics: bool = Field(default=True, description="Off: an administrator makes them.")
    retention_days: Positive = Field(default=7, description="For topics that hold content.")
    audit_retention_days: Positive = Field(default=90, description="For `audit`.")
    disk_mb: Count = Field(
        default=10_240, description="For the embedded broker. Past it, old history is dropped."
    )
    session_timeout_s: Positive = Field(
        default=6, description="How long a dead worker keeps its partitions."
    )
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        default="PLAINTEXT", description="How to connect to the brokers."
    )
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = Field(
        default="PLAIN", description="For the two SASL protocols."
    )
    sasl_username: str | None = Field(default=None, description="For SASL.")
    sasl_password_env: Variable | None = Field(default=None, description="Holds the SASL password.")
    ssl_ca_file: Path | None = Field(default=None, description="Absent: the system's authorities.")
    ssl_cert_file: Path | None = Field(default=None, description="For mutual TLS.")
    ssl_key_file: Path | None = Field(default=None, description="That certificate's key.")
