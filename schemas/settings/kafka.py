"""`[kafka]`: the cluster, how to reach it, and what Carpool keeps on it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .environment import Secret, secret_of
from .fields import Count, Label, Positive, Variable
from .policy import Section

_BROKER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w-]+(\.[\w-]+)*\.?)(:[0-6]?\d{1,4})?")


def _brokers(addresses: str) -> str:
    if not all(_BROKER.fullmatch(each.strip()) for each in addresses.split(",")):
        raise ValueError("must be host:port, or several with commas between")
    return addresses


Brokers = Annotated[str, AfterValidator(_brokers)]
Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]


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
    sasl_mechanism: Mechanism = Field(default="PLAIN", description="For the two SASL protocols.")
    sasl_username: str | None = Field(default=None, description="For SASL.")
    sasl_password_env: Variable | None = Field(default=None, description="Holds the SASL password.")
    sasl_password_file: Path | None = Field(default=None, description="Or this does.")
    sasl_token_env: Variable | None = Field(default=None, description="For `OAUTHBEARER`.")
    sasl_token_file: Path | None = Field(default=None, description="Or this, for one that expires.")
    sasl_extensions: dict[str, str] = Field(default={}, description="Sent with that token.")
    aws_region: Label | None = Field(default=None, description="For `AWS_MSK_IAM`.")
    ssl_ca_file: Path | None = Field(default=None, description="Absent: the system's authorities.")
    ssl_cert_file: Path | None = Field(default=None, description="For mutual TLS.")
    ssl_key_file: Path | None = Field(default=None, description="That certificate's key.")

    @property
    def sasl_password(self) -> Secret | None:
        return secret_of("kafka.sasl_password", self.sasl_password_env, self.sasl_password_file)

    @property
    def sasl_token(self) -> Secret | None:
        return secret_of("kafka.sasl_token", self.sasl_token_env, self.sasl_token_file)
