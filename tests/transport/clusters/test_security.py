"""TLS, SASL and the least ACLs, on a real broker."""

import asyncio
import tomllib

import pytest

from carpool.client.caller import Caller
from carpool.schemas.events import wire
from carpool.schemas.settings.environment import SetupError
from carpool.schemas.settings.kafka import Kafka
from carpool.schemas.settings.models import Settings
from carpool.transport.connection import Connection, Unreachable
from carpool.transport.pipeline_topics import committed_offsets
from carpool.transport.reader import Reader
from carpool.transport.topic_admin import create_topic
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, Cluster, chat, said
from tests.rigs.company import put
from tests.rigs.pipelines import EMBEDDING, Piped, is_vector_of
from tests.transport.clusters.secured import MANUAL, PASSWORD, Secured, certificate

TENANTS = ["red", "blue"]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    (secured := Secured(tmp_path_factory.mktemp("secured"))).broker.start()
    yield secured
    secured.broker.stop(grace_s=0)


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", PASSWORD)
    for tenant in TENANTS:
        monkeypatch.setenv(tenant, f"the-key-of-the-tenant-{tenant}")


@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [
        ("SSL", None),
        ("SASL_SSL", "PLAIN"),
        ("SASL_SSL", "SCRAM-SHA-512"),
        ("SASL_PLAINTEXT", "SCRAM-SHA-256"),
    ],
)
async def test_a_request_is_served(secured, provider, tmp_path, protocol, mechanism):
    kafka = secured.settings(protocol, mechanism=mechanism) | {"partitions": 1}
    async with Cluster("", provider.url, tmp_path, kafka_settings=kafka) as cluster:
        assert said((await cluster.post(CHAT, chat("hello"))).json) == answer_for("hello")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("PLAIN", "password"),
        ("SCRAM-SHA-512", "credentials"),
        ("stranger's certificate", "certificate verify failed"),
    ],
)
async def test_a_refused_login_names_its_cause(secured, monkeypatch, tmp_path, mistake, cause):
    if mistake == "stranger's certificate":
        kafka = secured.settings() | {"ssl_ca_file": certificate(tmp_path / "stranger.pem")}
    else:
        kafka = secured.settings(mechanism=mistake)
        monkeypatch.setenv("KAFKA_PASSWORD", "a-wrong-guess")
    with pytest.raises(Unreachable, match=cause) as refused:
        await Connection(Kafka(**kafka)).consumer()
    assert "a-wrong-guess" not in str(refused.value)


@pytest.mark.parametrize("source", ["env", "file"])
async def test_a_password_that_is_sent_in_the_clear_is_warned_of(secured, caplog, tmp_path, source):
    kafka = secured.settings("SASL_PLAINTEXT")
    if source == "file":
        del kafka["sasl_password_env"]
        kafka["sasl_password_file"] = put(tmp_path / "password", PASSWORD)
    caplog.set_level("WARNING", logger="aiokafka.conn")
    async with Connection(Kafka(**kafka)).admin():
        assert "in the clear" in caplog.text


def administered(secured, provider, folder, leave_out=None):
    tenants = {name: {"api_key_env": name} for name in TENANTS}
    kafka = secured.settings() | {"partitions": 16, "create_topics": False}
    cluster = Cluster(
        "", provider.url, folder, workers=0, gateways=0, tenants=tenants, kafka_settings=kafka
    )
    secured.make_topics(cluster.topics.prefix, TENANTS)
    secured.grant(cluster.topics.prefix, TENANTS, leave_out)
    return cluster


def log_in(cluster, user):
    cluster.configure(kafka=cluster.values["kafka"] | {"sasl_username": user})
    return Connection(cluster.settings.kafka)


async def test_the_documented_topics_and_acls_are_enough(secured, provider, tmp_path):
    async with administered(secured, provider, tmp_path) as cluster:
        await cluster.add_worker()  # As root, which can check the topics' settings.
        log_in(cluster, "worker")
        await cluster.add_worker()
        await cluster.workers[0].stop()
        log_in(cluster, "gateway")
        await cluster.add_gateway()

        blue = {"authorization": "Bearer the-key-of-the-tenant-blue"}
        for headers in (blue, blue, blue | {"idempotency-key": "once"}):
            response = await cluster.post(CHAT, chat("hello"), headers)
            assert said(response.json) == answer_for("hello")
        await cluster.produce(b"not JSON")
        await cluster.events(cluster.topics.dead_letters, 1)

        client = log_in(cluster, "client")
        async with Caller(client, ["red"]) as caller:
            options = wire.write_options({"tenant": "red", "url": CHAT})
            reply = await caller.call(caller.planner.plan(options, wire.encode(chat("hi"))), "id")
            assert reply.status == "ok"
        for part in (cluster.workers[1].parts.worker._outbox, caller.outbox):
            await asyncio.wait_for(part.flush(), 30)
        async with Reader(client) as reader:
            for topic in (cluster.topics.replies("blue"), cluster.topics.results):
                with pytest.raises(SetupError, match="may not be read"):
                    await reader.partitions(topic)


@pytest.mark.long
@pytest.mark.parametrize("makes_output", [True, False])
async def test_the_documented_acls_are_enough_for_a_pipeline(
    secured, provider, tmp_path, makes_output
):
    async with administered(secured, provider, tmp_path) as cluster:
        docs = await Piped(cluster, "docs").configure(tenant="red", **EMBEDDING).create()
        if not makes_output:
            async with cluster.connection.admin() as admin:
                await create_topic(cluster.connection, admin, docs.sink, 1, {})
        group = cluster.topics.pipeline_group("docs")
        names = {"from_topic": ("TOPIC", docs.source), "to_topic": ("TOPIC", docs.sink)}
        names["Group `<prefix>.pipelines.<name>"] = "GROUP", group
        secured.grant_pipeline(names, makes_output=makes_output)
        cluster.configure(kafka=cluster.values["kafka"] | {"create_topics": makes_output})
        log_in(cluster, "worker")
        await cluster.add_worker()
        docs.send("k", {"text": "hello"})

        (value,) = await docs.values(1)
        assert is_vector_of("hello", value["embedding"])
        async with cluster.connection.admin() as admin:
            assert sum((await committed_offsets(admin, group, docs.source)).values()) == 1


@pytest.mark.long
async def test_a_worker_that_may_not_join_its_group_stops_and_says_so(secured, provider, tmp_path):
    async with administered(secured, provider, tmp_path, ("worker", "Read", "workers")) as cluster:
        log_in(cluster, "worker")
        with pytest.raises(SetupError, match=f"does not allow.*{cluster.topics.group}"):
            await cluster.add_worker()


def test_the_manuals_settings_are_valid():
    blocks = [block.split("```")[0] for block in MANUAL.read_text().split("```toml\n")[1:]]
    assert [Settings(**tomllib.loads(block)).kafka.partitions for block in blocks] == [16, 16]
