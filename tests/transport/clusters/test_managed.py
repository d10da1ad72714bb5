"""Brokers with the topic rules that managed services are reported to have."""

import pytest

from carpool.schemas.settings.environment import SetupError
from carpool.transport import topic_setup
from tests.rigs.cluster import CHAT, Cluster, chat, eventually
from tests.transport.clusters.managed import REFUSED, service_at, unclean_broker
from tests.transport.clusters.test_topics import config_of, resource

pytestmark = pytest.mark.long

UNCLEAN = "unclean.leader.election.enable"
WEEK_MS, DAY_MS = 7 * 86_400_000, 86_400_000


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    broker, *ports = unclean_broker(tmp_path_factory.mktemp("managed"))
    with broker:
        yield ports


@pytest.fixture
async def service(ports):
    async with service_at(*ports) as service:
        yield service


@pytest.fixture
def on_service(service, provider, tmp_path):
    def cluster(**kafka):
        own = {"partitions": 2} | kafka
        return Cluster(service.address, provider.url, tmp_path, kafka_settings=own)

    return cluster


async def served_with(cluster, topic):
    """That topic's settings, once a request has been served and a second worker has started."""
    async with cluster, cluster.connection.admin() as admin:
        assert (await cluster.post(CHAT, chat("Hi"))).status == 200
        await cluster.add_worker()
        return await config_of(admin, getattr(cluster.topics, topic))


async def test_msks_unclean_default_is_overridden_on_new_topics_and_old(on_service):
    async with on_service() as cluster, cluster.connection.admin() as admin:
        name = cluster.topics.requests

        async def is_unclean():
            return (await config_of(admin, name))[UNCLEAN] == "true"

        assert not await is_unclean()
        await admin.alter_configs([resource(name, {"retention.ms": str(WEEK_MS)})])
        await eventually(is_unclean)
        await topic_setup.prepare(cluster.settings, cluster.connection)
        assert not await is_unclean()


async def test_unclean_elections_that_cannot_be_turned_off_are_named(service, on_service):
    service.rule = lambda key, value: REFUSED if key == UNCLEAN else value
    with pytest.raises(ExceptionGroup) as raised:
        await served_with(on_service(), "requests")
    assert raised.group_contains(SetupError, match=f"needs {UNCLEAN}=false")


async def test_settings_that_are_not_reported_as_on_redpanda(service, on_service):
    service.hidden = UNCLEAN, "max.message.bytes", "segment.ms"
    assert UNCLEAN not in await served_with(on_service(), "requests")


async def test_short_segments_and_tuning_are_refused_as_on_confluent(service, on_service):
    def rule(key, value):
        too_short = key == "segment.ms" and int(value) < 600_000
        return REFUSED if too_short or key in (UNCLEAN, "min.cleanable.dirty.ratio") else value

    service.rule, service.hidden = rule, (UNCLEAN,)
    journal = await served_with(on_service(), "journal")
    assert (journal["segment.ms"], journal["cleanup.policy"]) == ("600000", "compact,delete")


@pytest.mark.parametrize("over", [REFUSED, str(WEEK_MS)], ids=["refused", "clamped"])
async def test_retention_is_a_week_at_most_as_on_event_hubs(service, on_service, over):
    def rule(key, value):
        if key == "retention.ms" and int(value) > WEEK_MS:
            return over
        return REFUSED if value == "compact,delete" else value

    service.rule = rule
    assert (await served_with(on_service(), "kept"))["retention.ms"] == str(WEEK_MS)


async def test_too_short_a_retention_names_the_setting_that_helps(service, on_service):
    service.rule = lambda key, value: (
        str(min(int(value), DAY_MS)) if key == "retention.ms" else value
    )
    with pytest.raises(ExceptionGroup) as raised:
        await served_with(on_service(), "requests")
    assert raised.group_contains(SetupError, match=r"but has 86400000.*kafka\.retention_days")
    assert await served_with(on_service(retention_days=1), "requests")


async def test_a_service_without_compaction_is_refused(service, on_service):
    service.rule = lambda key, value: REFUSED if "compact" in value else value
    with pytest.raises(ExceptionGroup) as raised:
        await served_with(on_service(), "control")
    assert raised.group_contains(SetupError, match=r"Cannot create.*cleanup\.policy")
