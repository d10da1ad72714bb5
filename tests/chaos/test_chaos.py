"""Short versions of the long runs, and proof that their checker can fail."""

import asyncio
from random import Random

import pytest

from tests.chaos import overload
from tests.chaos.callers import Callers
from tests.chaos.checker import Checker
from tests.chaos.flood import Flood
from tests.chaos.provider import Provider
from tests.chaos.run import Script, run, settle
from tests.chaos.stage import Stage
from tests.rigs.cluster import eventually
from tests.rigs.scenes import all_committed

NO_JOURNAL = """
from carpool.streams.runtime.faust_adapter import Group
Group.write_row = lambda *_: None
from carpool.streams.core.recovery import checkpoint
checkpoint._journal_is_whole = lambda *_: True
"""
# As stock Faust does: offsets are committed for what has been read, whether or not it is safe.
EAGER_COMMITS = """
from carpool.streams.core.state.position import Commit
from carpool.streams.runtime import checkpoints
async def checkpoint(partitions, group, *_, **__):
    commits = {each.number: Commit(offset=each.position.next_offset) for each in partitions}
    return await group.commit(commits)
checkpoints.checkpoint = checkpoint
"""


@pytest.mark.timeout(300)
async def test_nothing_is_lost_or_crossed_in_a_short_run(tmp_path):
    faults = ["provider-resets", "kill-worker", "cut-connections", "kill-gateway", "restart-worker"]
    faults += ["raise-in-intake", "damage-index"]
    script = Script(requests=5000, only=faults, brokers=1, gateways=1, partitions=4)
    script.kafka_per_s, script.http_per_s, script.kinds = 400, 30, [*Callers.WEIGHTS]
    script.fault_s, script.pause_s, script.session_timeout_s = 0.5, 0.5, 2

    verdict = await run(script, tmp_path)

    assert verdict.passed, str(verdict)
    assert verdict.requests.keys() == {"kafka", "pipeline", *script.kinds}
    assert verdict.errors.total() < verdict.requests.total() / 10


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_every_feature_is_at_work_through_reloads_and_cancels(tmp_path):
    faults = ["reload", "cancel-tenant", "kill-worker", "reload-broken", "cancel-caller", "reload"]
    script = Script(requests=10_000, only=faults, brokers=1, partitions=4, kafka_per_s=400)
    script.fault_s, script.session_timeout_s = 1, 3

    verdict = await run(script, tmp_path)

    assert verdict.passed, str(verdict)
    assert verdict.errors["cancelled"]
    at_work = {
        "marked",
        "prefix cached",
        "by flex",
        "by batch",
        "pooled on first",
        "pooled on second",
    }
    assert at_work <= set(+verdict.features), str(verdict)


@pytest.mark.long
@pytest.mark.timeout(900)
async def test_nothing_is_wrong_when_logs_lose_their_tails_or_the_disk_is_full(tmp_path):
    faults = ["lose-tails", "kill-worker", "lose-tails", "fill-disk", "lose-tails"]
    script = Script(requests=20_000, only=faults, brokers=1, gateways=1, partitions=4)
    script.kafka_per_s, script.http_per_s, script.session_timeout_s = 400, 30, 3

    verdict = await run(script, tmp_path)

    assert verdict.passed, str(verdict)


@pytest.mark.parametrize(
    "patch",
    [NO_JOURNAL, pytest.param(EAGER_COMMITS, marks=pytest.mark.long)],
    ids=["no journal", "eager commits"],
)
async def test_the_checker_reports_the_loss_when_a_guard_is_taken_out(kafka, tmp_path, patch):
    checker = Checker()
    provider = Provider(checker, Random(0))
    provider.slowest_s = 0
    async with (
        provider.simulator as simulator,
        Stage(
            kafka,
            simulator.url,
            tmp_path,
            patch=patch,
            gateways=0,
            kafka_settings={"session_timeout_s": 1.5},
        ) as stage,
        Flood(stage, checker, Random(0)) as flood,
    ):
        answer, simulator.hook = simulator.hook, lambda *_: asyncio.Event().wait()
        await flood.send(1000)
        stranded = set(checker.waiting)

        async def all_are_waiters():
            return sum(report.waiters for report in await stage.reports()) == 1000

        await eventually(all_are_waiters)
        await all_committed(stage)
        await stage.remove("worker", stage.workers[0], kill=True)
        simulator.hook = answer
        await stage.start("worker")
        await flood.send(1000)
        await eventually(lambda: checker.waiting <= stranded)
        await settle(checker, 0.5)

    verdict = checker.verdict()
    assert not verdict.passed
    assert set(verdict.lost) == stranded


@pytest.mark.long
@pytest.mark.timeout(3600)
async def test_a_million_queued_requests_fit_in_memory_and_all_drain(tmp_path):
    result = await overload.run(overload.Script(), tmp_path)
    assert result.passed, str(result)
