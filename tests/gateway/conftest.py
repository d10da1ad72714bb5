"""One cluster for each module, with two gateways, two tenants and a route of each kind."""

import asyncio
import os
from unittest import mock

import pytest
import pytest_asyncio

from carpool.workflows.simulator import Simulator
from tests.rigs.cluster import Cluster, eventually

KEYS = {name: f"{name}-key-0123456789" for name in ("acme", "acme_ci", "bolt", "provider")}
ACME = {"authorization": f"Bearer {KEYS['acme']}"}
BOLT = {"authorization": f"Bearer {KEYS['bolt']}"}


def settings(upstream):
    common = {"api_key_env": "TEST_KEY_provider", "max_attempts": 2}
    azure = {"kind": "azure", "api_version": "2024-10-21", "models": ["my-deployment"]}
    return {
        "routes": {
            "azure": {"base_url": upstream, **azure, **common},
            "compat": {"base_url": f"{upstream}/v1beta/openai", "models": ["gemini-*"], **common},
            "gemini": {"kind": "gemini", "base_url": upstream, "models": ["gemini-*"], **common},
            "claude": {"kind": "anthropic", "base_url": upstream, "models": ["claude-*"], **common},
            "main": {"base_url": f"{upstream}/v1", **common},
        },
        "aliases": {"fast": "sim-chat"},
        "tenants": {
            "acme": {"api_key_env": "TEST_KEY_acme", "keys": {"ci": "TEST_KEY_acme_ci"}},
            "bolt": {"api_key_env": "TEST_KEY_bolt", "models": ["sim-chat", "gemini-3*"]},
        },
    }


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(kafka, tmp_path_factory):
    with mock.patch.dict(os.environ, {f"TEST_KEY_{name}": key for name, key in KEYS.items()}):
        async with Simulator(api_key=KEYS["provider"]) as sim:
            folder = tmp_path_factory.mktemp("carpool")
            async with Cluster(kafka, sim.url, folder, gateways=2, **settings(sim.url)) as cluster:
                yield cluster, sim


@pytest_asyncio.fixture(loop_scope="module")
async def sim(running):
    """The provider, with no calls so far. Any that a test leaves held are let go after it."""
    _, sim = running
    sim.reset()
    sim.release = asyncio.Event()
    yield sim
    sim.hook = None
    sim.release.set()
    await eventually(lambda: not sim.in_flight)


@pytest.fixture
def cluster(running, sim):
    return running[0]


@pytest.fixture
def prompt(request):
    """Text that no other test sends, so that the cache has no answer for it."""
    return request.node.name
