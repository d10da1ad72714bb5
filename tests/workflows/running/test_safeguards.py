"""A program that runs a worker gets its safeguards with no command line."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, sys
from carpool.workflows.running import safeguards
from carpool.workflows.text import printable

async def main():
    safeguards.install()
    asyncio.get_running_loop().call_soon({failing}, None)
    await asyncio.sleep(0.01)
    assert "carpool.cli" not in sys.modules

asyncio.run(main())
"""


@pytest.mark.parametrize(("failing", "status"), [("printable", 70), ("len", 0)])
def test_only_a_failing_timer_of_carpools_ends_the_process(failing, status):
    command = sys.executable, "-c", PROGRAM.format(failing=failing)
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == status
    assert "TypeError" in ran.stdout + ran.stderr
