"""A real server whose model is replaced under its name."""

import asyncio
import socket

import httpx
import pytest

from carpool.transport.session import read_cluster
from tests.real.conftest import EMBEDDING_MODEL, RERANKING_MODEL, llama_server
from tests.rigs.cluster import Cluster

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

BODY = {"model": EMBEDDING_MODEL, "input": [f"Invoice {n} is due." for n in range(40)]}
ONE = BODY | {"input": BODY["input"][-1]}


async def test_no_old_vector_is_served_once_the_cache_time_has_passed(kafka, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, rules = f"http://127.0.0.1:{port}", {"sharing": {"cache_ttl_s": 1}}
    same = {"port": port, "name": EMBEDDING_MODEL}

    async def through(cluster):
        """Checks every vector against the server's own, and returns the first."""
        direct = httpx.post(f"{url}/v1/embeddings", json=BODY, timeout=60).json()["data"]
        wanted = [pytest.approx(row["embedding"], abs=1e-3) for row in direct]
        one, many = [await cluster.post("/v1/embeddings", body) for body in (ONE, BODY)]
        assert [row["embedding"] for row in many.json["data"]] == wanted
        assert one.json["data"][0]["embedding"] == wanted[-1]
        return direct[0]["embedding"]

    async with Cluster(kafka, url, tmp_path, route={"check_models": False}, **rules) as cluster:
        with llama_server(EMBEDDING_MODEL, tmp_path, "--embeddings", **same):
            old = await through(cluster)
            await asyncio.sleep(1.1)
            await through(cluster)
            assert not (await read_cluster(cluster.connection)).purges
        # Another model of the same width.
        with llama_server(RERANKING_MODEL, tmp_path, "--embeddings", "--pooling", "mean", **same):
            await asyncio.sleep(1.1)
            new = await through(cluster)
        assert len(new) == len(old) and new != pytest.approx(old, abs=1e-3)
