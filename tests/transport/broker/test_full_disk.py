"""The data folder is on a small disk of its own, which fills up."""

import json
import subprocess
from contextlib import suppress

import pytest

from tests.rigs.cluster import eventually
from tests.rigs.commands import run
from tests.transport.broker.rig import has_ended, up, write_settings


@pytest.fixture
def disk(home):
    (disk := home / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]).returncode:
        pytest.skip("This machine does not let the tests mount a disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while filler.write(bytes(1 << 20)):
            pass


async def test_a_broker_that_cannot_start_names_the_disk(disk):
    fill(disk)
    ran = await run("broker", "--port", 0, "--data-dir", disk / "data")

    (line,) = ran.err.splitlines()
    assert ran.code == 1
    assert f"The disk at {disk}, which holds {disk / 'data'}" in line


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_it_serves_again_once_there_is_room_with_nothing_lost(home, disk, provider, gate):
    write_settings(home, provider)
    async with up("--data-dir", disk / "data") as carpool:
        jobs = {f"slow {n}": await carpool.submit(f"slow {n}") for n in range(10)}
        fill(disk)
        # A few more may fit in the pages that the files already have.
        while job := await carpool.submit(prompt := f"slow {len(jobs)}" + " padding" * 100):
            jobs[prompt] = job
        await eventually(lambda: has_ended(carpool.java))

        (disk / "filler").unlink()
        gate.open()
        jobs["after"] = await eventually(lambda: carpool.submit("after"))
        for prompt, job in jobs.items():
            assert await carpool.has_answered(job, prompt)
        ran = await carpool.command.interrupt()

    assert ran.code == 0
    events = [json.loads(line)["event"] for line in ran.err.splitlines()]
    assert any(f"The disk at {disk}, which holds" in event for event in events)
