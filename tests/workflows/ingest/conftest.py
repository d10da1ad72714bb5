"""One cluster for the tests of a module that do not restart or reconfigure it."""

import pytest
import pytest_asyncio

from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import Cluster
from tests.workflows.ingest.rig import Rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(kafka, tmp_path_factory):
    async with Simulator() as provider, Simulator() as gone:
        await gone.stop()
        base = {"base_url": f"{provider.url}/v1", "check_models": False}
        routes = {
            "capped": base | {"models": ["capped-*"], "max_batch_tokens": 100},
            "single": base | {"models": ["single-*"], "max_concurrency": 1},
            "uncached": base | {"models": ["uncached-*"], "embedding_ttl_s": 0},
            "named": base | {"models": ["named-*"], "per_input_options": ["input_type"]},
            "down": base | {"models": ["down-*"], "base_url": gone.url, "outage_wait_s": 0},
            "google": {"kind": "gemini", "base_url": provider.url, "check_models": False},
            "main": base | {"models": ["sim-*", "gpt-*", "text-*"]},
        }
        routes["google"]["models"] = ["gemini-*"]
        folder = tmp_path_factory.mktemp("ingestion")
        async with Cluster(kafka, provider.url, folder, routes=routes) as cluster:
            yield Rig(cluster, provider)


@pytest.fixture
def rig(shared):
    shared.provider.reset()
    vars(shared.provider).update(hook=None, dimensions=8, max_inputs=2048, tokens_per_min=None)
    return shared
