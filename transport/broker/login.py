"""The broker's password, and the files that give it to Kafka and to clients."""

import secrets
from pathlib import Path

from ..local_broker import CLIENT_FILE, USER
from .folder import write_private

# Java's clients spell a login in a way that librdkafka refuses, so they have a file of their own.
_JAVA_CLIENT_FILE = "java-client.properties"


def password_of(folder: Path) -> str:
    """Made once and then kept, so that other clients' copies outlast a restart."""
    file = folder / "password"
    if not file.exists() or not file.read_text().strip():
        write_private(file, f"{secrets.token_hex(24)}\n")
    return file.read_text().strip()


def server_settings(password: str) -> dict[str, str]:
    """Both listeners want the password, which the broker also uses to talk to itself."""
    login = _java_login(password, f' user_{USER}="{password}"')
    return {
        "listener.security.protocol.map": "CLIENTS:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
        "sasl.mechanism.controller.protocol": "PLAIN",
        "listener.name.clients.plain.sasl.jaas.config": login,
        "listener.name.controller.plain.sasl.jaas.config": login,
    }


def write_client_files(folder: Path, address: str, password: str | None) -> None:
    usual = java = f"bootstrap.servers={address}\n"
    if password:
        both = f"{usual}security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n"
        usual = f"{both}sasl.username={USER}\nsasl.password={password}\n"
        java = f"{both}sasl.jaas.config={_java_login(password)}\n"
    write_private(folder / CLIENT_FILE, usual)
    write_private(folder / _JAVA_CLIENT_FILE, java)


def _java_login(password: str, more: str = "") -> str:
    module = "org.apache.kafka.common.security.plain.PlainLoginModule"
    return f'{module} required username="{USER}" password="{password}"{more};'
