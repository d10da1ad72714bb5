"""Topics that are missing, misconfigured or changed."""

import asyncio

import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.transport import topic_setup
from carpool.transport.connection import admin_api, is_embedded
from tests.chaos.brokers import Brokers
from tests.rigs.cluster import Cluster, eventually

ONE = {"partitions": 1}


def resource(name, config=None):
    kinds = admin_api.config_resource
    return kinds.ConfigResource(kinds.ConfigResourceType.TOPIC, name, config)


async def config_of(admin, name):
    (response,) = await admin.describe_configs([resource(name)])
    return {entry[0]: entry[1] for entry in response.resources[0][4]}


async def test_missing_topics_are_named_when_carpool_may_not_make_them(carpool):
    with pytest.raises(SetupError, match=r"do not exist.*\.journal"):
        await (
            await carpool(workers=0, gateways=0, kafka_settings={"create_topics": False})
        ).add_worker()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cleanup.policy", "compact"),
        ("retention.ms", "60000"),
        ("max.message.bytes", "100000"),
        ("unclean.leader.election.enable", "true"),
    ],
)
async def test_a_topic_that_could_lose_requests_is_refused(carpool, name, value):
    cluster = await carpool(workers=0, gateways=0, kafka_settings=ONE)
    await topic_setup.prepare(cluster.settings, cluster.connection)
    async with cluster.connection.admin() as admin:
        await admin.alter_configs([resource(cluster.topics.requests, {name: value})])

        async def altered():
            return (await config_of(admin, cluster.topics.requests))[name] == value

        await eventually(altered)

    with pytest.raises(SetupError, match=rf"\.requests needs {name}"):
        await topic_setup.prepare(cluster.settings, cluster.connection, change=False)


async def test_an_old_journal_on_the_embedded_broker_is_synced_from_now_on(carpool):
    cluster = await carpool(workers=0, gateways=0, kafka_settings=ONE)
    journal = cluster.topics.journal
    old = topic_setup.wanted_topics(cluster.settings, cluster.connection)[journal].config
    async with cluster.connection.admin() as admin:
        if not is_embedded(await admin.describe_cluster()):
            pytest.skip("Only the embedded broker is told to sync")
        await admin.create_topics([admin_api.NewTopic(journal, 1, 1, topic_configs=old)])

        async def has(config):
            return config.items() <= (await config_of(admin, journal)).items()

        await eventually(lambda: has(old))
        await topic_setup.prepare(cluster.settings, cluster.connection)
        await eventually(lambda: has(old | {"flush.messages": "1"}))


async def test_more_replicas_than_brokers_is_explained(carpool):
    cluster = await carpool(workers=0, gateways=0, kafka_settings={"replication_factor": 99})
    with pytest.raises(SetupError, match="replication factor"):
        await cluster.add_worker()


async def test_another_partition_count_in_the_settings_is_explained(carpool):
    cluster = await carpool(gateways=0, kafka_settings=ONE)
    cluster.configure(kafka=cluster.values["kafka"] | {"partitions": 2})
    with pytest.raises(SetupError, match=r"has 1 partitions, but needs 2.*cannot change"):
        await cluster.add_worker()


@pytest.mark.long
async def test_added_partitions_stop_a_running_worker_and_a_new_one(carpool):
    cluster = await carpool(gateways=0, kafka_settings=ONE)
    worker = cluster.workers.pop()
    async with cluster.connection.admin() as admin:
        await admin.create_partitions({cluster.topics.requests: admin_api.NewPartitions(2)})

    await asyncio.wait([worker.parts.worker.failure], timeout=60)
    with pytest.raises(SetupError, match=r"Partitions were added.*cannot change"):
        await worker.stop()
    with pytest.raises(SetupError, match=r"has 2 partitions, but needs 1.*cannot change"):
        await cluster.add_worker()


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_topics_on_three_brokers_have_three_replicas_and_need_two(provider, tmp_path):
    async with Brokers(tmp_path, 3) as brokers:
        cluster = Cluster(brokers.address, provider.url, tmp_path, gateways=0)
        async with cluster, cluster.connection.admin() as admin:
            names = [*topic_setup.wanted_topics(cluster.settings, cluster.connection)]
            topics = await admin.describe_topics(names)
            assert {len(each["replicas"]) for t in topics for each in t["partitions"]} == {3}
            assert {(await config_of(admin, n))["min.insync.replicas"] for n in names} == {"2"}
