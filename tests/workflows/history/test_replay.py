import asyncio
from contextlib import closing

import pytest

from carpool.client.history import Filter
from carpool.workflows.history.archive import Archive
from carpool.workflows.history.gather import gather
from carpool.workflows.history.responses import recorded_responses
from tests.workflows.history.mixed import lines

pytestmark = pytest.mark.asyncio(loop_scope="package")


async def test_every_answer_comes_back_byte_for_byte_with_everything_stopped(run):
    before = await run.ends()

    ran = await run.cluster.cli("replay", "--json")

    assert ran.code == 0, ran.err
    responses = {each["id"]: each for each in lines(ran) if each["outcome"] != "duplicate"}
    replayed = {
        name: (responses[got.id]["http_status"], responses[got.id].get("body", "").encode())
        for name, got in run.got.items()
    }
    expected = {name: (got.status, got.body) for name, got in run.got.items()}
    # A job's answer is the one that its poll got, and an early poll got none.
    expected |= {"job": expected["polled"], "pending": (202, b"")}
    assert {name: each for name, each in replayed.items() if each != expected[name]} == {}
    assert len({replayed[f"sampled {n}"] for n in range(3)}) == 3
    assert replayed["broken"][1].count(b"data:") == 3
    assert [each["at"] for each in lines(ran)] == sorted(each["at"] for each in lines(ran))
    assert await run.ends() == before


async def test_one_answer_as_bytes_or_for_people(run):
    raw, shown, missing = await asyncio.gather(
        run.cluster.cli("replay", "--id", run.got["stream again"].id, "--raw"),
        run.cluster.cli("replay", "--id", "plain"),
        run.cluster.cli("replay", "--id", "never sent"),
    )

    assert raw.out.encode() == run.got["stream again"].body
    assert run.got["plain"].body.decode() in shown.out and "\x1b" not in shown.out
    assert "Replayed 1 of 1 request" in shown.err
    assert (missing.code, missing.err) == (1, "carpool: No requests match.\n")


async def test_a_filter_that_matches_one_input_gives_the_whole_answer(run):
    got = run.got["inputs"]
    with closing(Archive()) as archive:
        wanted = Filter(id=got.id, results=frozenset({"cached"}))
        await gather(archive, run.cluster.connection, wanted, prompts=False)

        (response,) = recorded_responses(archive)

    assert (response.id, response.outcome, response.body.encode()) == (got.id, "called", got.body)
