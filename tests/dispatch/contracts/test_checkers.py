"""Checks in child processes keep up with the answers, and one that is stopped spoils no other."""

import asyncio
import json
import time

import pytest

from carpool.dispatch.contracts.checkers import Checkers
from carpool.dispatch.contracts.schema_check import Check
from tests.dispatch.contracts.test_costly_schemas import BACKTRACKS, NEVER_MATCHED

YEAR = {"pattern": r"^\d{4}$"}
BROKEN = "They break the schema at /pattern"


@pytest.fixture
async def checkers():
    yield (made := Checkers())
    await made.close()


def check(checkers, schema, text):
    return checkers.problem("a", [Check("They", text, json.dumps(schema).encode())])


async def test_a_burst_on_a_busy_worker_is_checked_whole(checkers):
    async def keep_busy():
        while True:
            time.sleep(0.005)
            await asyncio.sleep(0)

    busy = asyncio.create_task(keep_busy())
    found = await asyncio.gather(*(check(checkers, YEAR, f'"{n}"') for n in range(700, 1300)))
    busy.cancel()
    assert found == [BROKEN] * 300 + [""] * 300


async def test_each_gets_its_own_verdict_around_one_that_is_stopped_or_withdrawn(checkers):
    asked = [(YEAR, '"1"'), (YEAR, '"2"'), (BACKTRACKS, NEVER_MATCHED), (YEAR, '"2000"')]
    tasks = [asyncio.create_task(check(checkers, *each)) for each in (*asked, asked[0])]
    await asyncio.sleep(0)
    tasks.pop(1).cancel()
    assert await asyncio.gather(*tasks) == [BROKEN, None, "", BROKEN]
