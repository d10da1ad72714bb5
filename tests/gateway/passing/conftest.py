"""Two tenants on one account of each dialect, with two workers and two gateways."""

import os
from unittest import mock

import pytest_asyncio

from carpool.workflows.simulator import Simulator
from tests.gateway.conftest import KEYS
from tests.rigs.cluster import Cluster

KEYS = KEYS | {"narrow": "narrow-key-0123456789", "thrifty": "thrifty-key-0123456789"}


def settings(upstream):
    common = {"api_key_env": "TEST_KEY_provider", "max_attempts": 2}
    azure = {"kind": "azure", "api_version": "2024-10-21", "models": ["my-*"]}
    limits = {"narrow": {"models": ["sim-chat"]}, "thrifty": {"budget_usd": 100}}
    return {
        "routes": {
            "azure": {"base_url": upstream, **azure, **common},
            "main": {"base_url": f"{upstream}/v1", **common},
            "gemini": {"kind": "gemini", "base_url": upstream, **common},
            "claude": {"kind": "anthropic", "base_url": upstream, **common},
        },
        "aliases": {"ears": "sim-whisper", "flash": "gemini-3.5-flash"},
        "prices": {"sim-*": {"input": 1000, "output": 2000}},
        "tenants": {
            name: {"api_key_env": f"TEST_KEY_{name}", **limits.get(name, {})}
            for name in ("acme", "bolt", "narrow", "thrifty")
        },
    }


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(kafka, tmp_path_factory):
    with mock.patch.dict(os.environ, {f"TEST_KEY_{name}": key for name, key in KEYS.items()}):
        async with Simulator(api_key=KEYS["provider"], stores=True) as sim:
            folder, parts = tmp_path_factory.mktemp("carpool"), {"workers": 2, "gateways": 2}
            async with Cluster(kafka, sim.url, folder, **parts, **settings(sim.url)) as cluster:
                yield cluster, sim
