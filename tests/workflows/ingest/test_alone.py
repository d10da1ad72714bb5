"""A file command with no Carpool running, and no settings."""

import asyncio

import pytest

from tests.rigs.cluster import CARPOOL, eventually
from tests.workflows.ingest.rig import command, corpus, expected, jsonl, texts


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_with_no_carpool_running_it_starts_its_own_and_resumes(provider, tmp_path):
    source, out = corpus(tmp_path, own := texts(400))
    more = "--upstream", provider.url, "--data-dir", tmp_path / "data", "--in-flight", "40"
    args = *CARPOOL, *command(source, out, *more)
    held = []

    async def hook(call, request):
        if call.number == 8:
            held.append(call)
            await asyncio.Event().wait()

    provider.hook = hook
    process = await asyncio.create_subprocess_exec(*args, cwd=tmp_path)
    try:
        await eventually(lambda: held)
        await asyncio.sleep(2)  # For the other calls to end.
    finally:
        process.kill()
        await process.wait()
    process = await asyncio.create_subprocess_exec(*args, cwd=tmp_path)
    assert await process.wait() == 0
    assert jsonl(out) == expected(own)
    assert provider.stats.inputs == 400
