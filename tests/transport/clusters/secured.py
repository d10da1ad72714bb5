"""A broker with TLS, SASL and ACLs, and an administrator who follows docs/operations.md."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path

from confluent_kafka import admin
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from carpool.transport.broker import Broker
from tests.chaos.brokers import HOST, free_ports

MANUAL = Path(__file__).parents[3] / "docs" / "operations.md"
PASSWORD = "open-sesame"


def certificate(path):
    """A self-signed certificate for loopback, with its key in the same file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={path.stem}")
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + signed.public_bytes(pem))
    return str(path)


def table(heading, manual=MANUAL):
    section = manual.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:2] == "| "]
    return rows[1:]


class Secured:
    """`root` may do anything. The other users may do only what they are granted."""

    def __init__(self, folder):
        protocols = ("PLAINTEXT", "SSL", "SASL_SSL", "SASL_PLAINTEXT", "CONTROLLER")
        ports = free_ports(len(protocols))
        self.addresses = {p: f"{HOST}:{port}" for p, port in zip(protocols, ports, strict=True)}
        self.ca_file = certificate(folder / "broker.pem")
        self.client_file = certificate(folder / "root.pem")
        users = " ".join(
            f'user_{name}="{PASSWORD}"' for name in ("root", "worker", "gateway", "client")
        )
        module = "org.apache.kafka.common.security"
        properties = {
            "listeners": ",".join(f"{name}://{at}" for name, at in self.addresses.items()),
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.ca_file,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.client_file,
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:root;User:CN=root",
        }
        for listener in ("listener.name.sasl_ssl", "listener.name.sasl_plaintext"):
            plain = f"{module}.plain.PlainLoginModule required {users};"
            properties[f"{listener}.plain.sasl.jaas.config"] = plain
            for bits in (256, 512):
                scram = f"{module}.scram.ScramLoginModule required;"
                properties[f"{listener}.scram-sha-{bits}.sasl.jaas.config"] = scram
        scram = [f"--add-scram=SCRAM-SHA-{b}=[name=root,password={PASSWORD}]" for b in (256, 512)]
        self.broker = Broker(
            folder / "kafka", ports[0], properties=properties, format_args=scram, brief=True
        )

    def settings(self, protocol="SASL_SSL", user="root", mechanism="PLAIN"):
        own = {"bootstrap_servers": self.addresses[protocol], "security_protocol": protocol}
        if protocol.endswith("SSL"):
            own["ssl_ca_file"] = self.ca_file
        if protocol == "SSL":
            return own | {"ssl_cert_file": self.client_file, "ssl_key_file": self.client_file}
        login = {"sasl_mechanism": mechanism, "sasl_username": user}
        return own | login | {"sasl_password_env": "KAFKA_PASSWORD"}

    @cached_property
    def _admin(self):
        return admin.AdminClient({"bootstrap.servers": self.addresses["PLAINTEXT"], "log_level": 0})

    def _do(self, action, items):
        for done in getattr(self._admin, action)(items).values():
            done.result(60)

    def make_topics(self, prefix, tenants):
        topics = []
        for name, partitions, policy, retention_ms, segment_ms, _ in table("Topics"):
            config = {"cleanup.policy": policy.strip("`"), "retention.ms": retention_ms}
            config["segment.ms"] = segment_ms
            for each in {name.strip("`").replace("<tenant>", tenant) for tenant in tenants}:
                topics.append(admin.NewTopic(f"{prefix}.{each}", int(partitions), 1, config=config))
        self._do("create_topics", topics)

    def grant(self, prefix, tenants, leave_out=None):
        """The client gets only the first tenant."""
        rules = []
        for user, operation, resources in table("ACLs"):
            for group, name in re.findall(r"(group )?`(.+?)`", resources):
                kind = "GROUP" if group else "TOPIC"
                own = tenants[:1] if user == "client" else tenants
                for each in {name.replace("<tenant>", tenant) for tenant in own}:
                    if (user, operation, each) != leave_out:
                        rule = kind, f"{prefix}.{each}", "LITERAL", f"User:{user}", "*"
                        rules.append(admin.AclBinding(*rule, operation.upper(), "ALLOW"))
        self._allow(rules)

    def grant_pipeline(self, names, *, makes_output):
        """`names` has what each word of the table in docs/pipelines.md stands for."""
        rules = []
        for operation, what, when in table("ACLs", MANUAL.with_name("pipelines.md")):
            kind, name = names[what.strip("`")]
            if makes_output or when == "Always":
                rule = (
                    kind,
                    name,
                    "LITERAL",
                    "User:worker",
                    "*",
                    operation.replace("Configs", "_Configs"),
                )
                rules.append(admin.AclBinding(*rule, "ALLOW"))
        self._allow(rules)

    def _allow(self, rules):
        self._do("create_acls", rules)
        # The broker applies them a moment after the controller has.
        any_rule = admin.AclBindingFilter("ANY", None, "ANY", None, None, "ANY", "ANY")
        while not set(rules) <= set(self._admin.describe_acls(any_rule).result(60)):
            time.sleep(0.02)
