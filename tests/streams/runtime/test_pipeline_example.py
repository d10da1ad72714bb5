"""The example, which keeps LanceDB in step with a topic."""

import asyncio
import subprocess
import sys
import tomllib
from pathlib import Path

import lancedb
import pytest

from tests.rigs.pipelines import Piped, is_vector_of


@pytest.mark.long
async def test_the_example_keeps_a_vector_store_in_step(carpool, provider):
    example = Path(__file__).parents[3] / "examples/pipelines"
    cluster = await carpool(workers=0, gateways=0)
    own = tomllib.loads((example / "carpool.toml").read_text())["pipelines"]["docs"]
    Piped(cluster, "docs").configure(
        **{k: v for k, v in own.items() if "topic" not in k}, quiet_ms=500
    )
    await cluster.add_worker()

    command = sys.executable, example / "vector_store.py"
    options = {"env": cluster.env, "cwd": cluster.folder, "timeout": 60, "text": True}
    out = await asyncio.to_thread(subprocess.check_output, command, **options)

    assert out.count("\n") == 2 and out in (example / "README.md").read_text()
    rows = lancedb.connect(cluster.folder / "vectors").open_table("docs").to_arrow().to_pylist()
    assert len(rows) == 2 and all(is_vector_of(row["text"], row["vector"]) for row in rows)
    assert provider.stats.inputs == 4
