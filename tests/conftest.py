import gc
import logging
from contextlib import AsyncExitStack

import pytest

from carpool.workflows.running.safeguards import collect_garbage_seldom
from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import Cluster
from tests.rigs.kafka import kafka as kafka

for noisy in ("aiokafka", "faust", "mode"):
    logging.getLogger(noisy).setLevel(logging.CRITICAL)


def pytest_sessionstart():
    """Workers run in this process too."""
    collect_garbage_seldom()


def pytest_collection_finish():
    """The SDKs are millions of objects, which every full collection would otherwise visit."""
    gc.freeze()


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
