"""Logging in to a real broker with tokens that expire, and with a password that is rotated."""

import asyncio
import json
import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from urllib.parse import parse_qs, urlsplit

import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.schemas.settings.kafka import Kafka
from carpool.transport.broker import Broker
from carpool.transport.connection import Connection, Unreachable
from carpool.transport.logins import security_options
from tests.chaos.brokers import HOST, free_ports
from tests.rigs.cluster import CHAT, Cluster, chat
from tests.rigs.company import put

SASL = {"security_protocol": "SASL_PLAINTEXT"}
AWS = SASL | {"sasl_mechanism": "AWS_MSK_IAM", "aws_region": "eu-west-1"}


def token(lasts_s):
    """An unsigned JWT, which Kafka's own validator takes until it expires."""
    claims = {"sub": "carpool", "iat": time.time() - 60, "exp": time.time() + lasts_s}
    parts = (json.dumps(each).encode() for each in ({"alg": "none"}, claims))
    return "".join(f"{urlsafe_b64encode(each).decode().rstrip('=')}." for each in parts)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    clients, peers, controller = free_ports(3)
    own, module = "listener.name.clients", "org.apache.kafka.common.security"
    properties = {
        "controller.quorum.voters": f"1@{HOST}:{controller}",
        "listeners": f"CLIENTS://{HOST}:{clients},"
        f"PEERS://{HOST}:{peers},CONTROLLER://{HOST}:{controller}",
        "inter.broker.listener.name": "PEERS",
        "listener.security.protocol.map": "CLIENTS:SASL_PLAINTEXT,"
        "PEERS:PLAINTEXT,CONTROLLER:PLAINTEXT",
        f"{own}.sasl.enabled.mechanisms": "OAUTHBEARER,PLAIN",
        f"{own}.oauthbearer.sasl.jaas.config": f"{module}.oauthbearer.OAuthBearerLoginModule "
        'required unsecuredLoginStringClaim_sub="broker";',
        f"{own}.plain.sasl.jaas.config": f"{module}.plain.PlainLoginModule "
        'required user_ann="right";',
        # So that it closes a connection whose token has expired, as managed services do.
        "connections.max.reauth.ms": "3600000",
    }
    with Broker(tmp_path_factory.mktemp("oauth"), clients, properties=properties, brief=True):
        yield f"{HOST}:{clients}"


@pytest.fixture
def made_up_aws(monkeypatch, tmp_path):
    """The signer finds these, and has nowhere else to look."""
    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUPKEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")


@pytest.mark.long
async def test_no_request_fails_while_tokens_expire(address, provider, tmp_path):
    file = tmp_path / "token"
    login = SASL | {"sasl_mechanism": "OAUTHBEARER", "sasl_token_file": put(file, token(8))}
    login["sasl_extensions"] = {"logicalCluster": "one"}

    async def renew():
        while True:
            await asyncio.sleep(1)
            put(file, token(8))

    renewing = asyncio.create_task(renew())
    async with Cluster(
        address, provider.url, tmp_path, kafka_settings=login, processes=True
    ) as cluster:
        statuses, until = [], time.time() + 25
        while time.time() < until:
            body = chat(f"Ask {len(statuses)}", temperature=1)
            statuses.append((await cluster.post(CHAT, body)).status)
    renewing.cancel()

    assert set(statuses) == {200}
    assert provider.stats.calls == len(statuses)


@pytest.mark.long
async def test_an_expired_token_is_refused_and_not_shown(address, tmp_path):
    login = {
        "sasl_mechanism": "OAUTHBEARER",
        "sasl_token_file": put(tmp_path / "t", old := token(-30)),
    }
    with pytest.raises(Unreachable) as raised:
        async with Connection(Kafka(bootstrap_servers=address, **SASL, **login)).admin():
            pass
    assert old not in str(raised.value)
    assert "invalid_token" in str(raised.value)


@pytest.mark.long
async def test_a_password_is_read_for_each_connection(address, tmp_path):
    login = {"sasl_username": "ann", "sasl_password_file": put(tmp_path / "password", "wrong")}
    connection = Connection(Kafka(bootstrap_servers=address, **SASL, **login))
    with pytest.raises(Unreachable):
        await connection.consumer()
    put(tmp_path / "password", "right")
    async with connection.admin() as admin:
        assert (await admin.describe_cluster())["brokers"]


@pytest.mark.long
async def test_awss_token_reaches_the_broker(address, made_up_aws):
    # Only MSK can check it. Kafka's own validator says that it is no JWT.
    with pytest.raises(Unreachable, match="invalid_token"):
        await Connection(Kafka(bootstrap_servers=address, **AWS)).consumer()


async def test_aws_signs_a_token_for_the_region(made_up_aws, monkeypatch):
    tokens = security_options(Kafka(**AWS))["sasl_oauth_token_provider"]
    url = urlsplit(urlsafe_b64decode(await tokens.token() + "==").decode())
    query = parse_qs(url.query)

    assert (url.hostname, query["Action"]) == (
        "kafka.eu-west-1.amazonaws.com",
        ["kafka-cluster:Connect"],
    )
    assert query["X-Amz-Credential"][0].startswith("MADEUPKEYID/")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(Exception, match="found no credentials"):
        await tokens.token()


@pytest.mark.parametrize(
    ("mechanism", "missing"), [("OAUTHBEARER", "sasl_token_file"), ("AWS_MSK_IAM", "aws_region")]
)
def test_what_a_mechanism_lacks_is_named(mechanism, missing):
    with pytest.raises(SetupError, match=missing):
        Connection(Kafka(**SASL, sasl_mechanism=mechanism))
