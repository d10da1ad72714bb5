"""A thousand tenants: what they cost in topics, records and connections."""

import asyncio

import pytest

from carpool.schemas.events.records import PIECE_BYTES
from carpool.schemas.settings.models import Settings
from carpool.schemas.settings.policy import Policy
from tests.rigs.cluster import CHAT, chat
from tests.rigs.company import bearer, one_up, put

ROUTES = {"main": {"base_url": "http://127.0.0.1:1/v1"}}


def test_the_policy_of_ten_thousand_tenants_fits_one_record_and_loses_nothing():
    tenants = {f"tenant-{n}": {"cache_ttl_s": 0, "max_priority": n % 10} for n in range(10_000)}
    policy = Settings.model_validate({"routes": ROUTES, "tenants": tenants}).policy()
    published = policy.model_dump_json()

    assert len(published) < PIECE_BYTES
    assert Policy.model_validate_json(published) == policy


@pytest.mark.long
@pytest.mark.timeout(400)
async def test_each_of_a_thousand_tenants_is_served_and_one_more_is_added(provider, tmp_path):
    def tenant(number):
        return {"api_key_file": put(tmp_path / f"{number}.key", f"key-{number}"), "rpm": 6000}

    tenants = {f"t{number}": tenant(number) for number in range(1000)}
    sixteen = {"kafka_settings": {"partitions": 16}}
    async with one_up(None, provider, tmp_path, tenants=tenants, **sixteen) as (cluster, up):

        async def ask(number, path=CHAT, body=None):
            return await cluster.post(path, body or chat("The same"), bearer(f"key-{number}"))

        assert {each.status for each in await asyncio.gather(*map(ask, range(1000)))} == {200}
        assert provider.stats.calls == 1000
        texts = {"model": "sim-embed", "input": ["a", "b", "c"]}
        for number in (0, 999):
            assert len((await ask(number, "/v1/embeddings", texts)).json["data"]) == 3
        cluster.configure(tenants=tenants | {"late": tenant(1000)})
        assert "reloaded" in await up.reload()
        assert (await ask(1000)).status == 200
        assert len(list((tmp_path / "kafka" / "topics").glob("test-*"))) < 1250
