import logging
from contextlib import AsyncExitStack

import pytest

from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import Cluster
from tests.rigs.kafka import kafka as kafka

for noisy in ("aiokafka", "faust", "mode"):
    logging.getLogger(noisy).setLevel(logging.CRITICAL)


@pytest.fixture
async def provider():
    async with Simulator() as simulator:
        yield simulator


@pytest.fixture
async def carpool(kafka, provider, tmp_path_factory):
    """`await carpool(...)` starts a `Cluster` in front of `provider`."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            folder = tmp_path_factory.mktemp("carpool")
            return await stack.enter_async_context(Cluster(kafka, provider.url, folder, **options))

        yield start
