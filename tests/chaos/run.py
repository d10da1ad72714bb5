"""One chaos run: load, faults, a quiet end, and the verdict."""

import asyncio
import re
import resource
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from carpool.transport.tasks import end
from tests.chaos.brokers import Brokers
from tests.chaos.callers import receiver
from tests.chaos.checker import Checker
from tests.chaos.disk import disk_at
from tests.chaos.evidence import evidence_in
from tests.chaos.faults import Faults
from tests.chaos.features import FeatureCallers
from tests.chaos.flood import Flood
from tests.chaos.pipelines import Changes
from tests.chaos.provider import Provider
from tests.chaos.routes import routes_at
from tests.chaos.stage import Stage


@dataclass
class Script:
    requests: int = 1_000_000
    faults: int = 81
    only: list[str] = field(default_factory=list)  # These faults, in this order.
    kinds: list[str] = field(default_factory=lambda: [*FeatureCallers.WEIGHTS])  # Over HTTP.
    brokers: int = 3
    workers: int = 2
    gateways: int = 2
    partitions: int = 8
    kafka_per_s: int = 2300
    http_per_s: int = 50
    backlog: int = 100_000  # While more than this many wait, both rates fall to a tenth.
    sampled: float = 0.01  # The share of those on Kafka that may not be shared.
    fault_s: float = 3
    pause_s: float = 3
    session_timeout_s: float = 6
    patience_s: float = 120  # At the end, this long with no reply makes the rest lost.
    seed: int = 0


async def settle(checker, patience_s):
    """Wait until every request has its final reply, or until replies have stopped coming."""
    fewest, since = len(checker.waiting), time.monotonic()
    while checker.waiting - checker.exposed and time.monotonic() - since < patience_s:
        await asyncio.sleep(0.05)
        if len(checker.waiting) < fewest:
            fewest, since = len(checker.waiting), time.monotonic()


async def _note_failed_webhooks(stage, checker):
    """A delivery whose record raised has no callback, so its dead letter is the word of it."""
    for letter in await stage.events(stage.topics.dead_letters):
        if letter["reason"]["code"] == "internal":
            for entity in re.findall(r'"entity":"(webhook-\d+)"', letter.get("event", "")):
                checker.failed(entity, "internal")


async def run(script, folder, say=print):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        checker, done = Checker(stack.enter_context(evidence_in(folder))), Counter()
        provider = Provider(checker, Random(f"provider {script.seed}"))
        may_fill = "fill-disk" in script.only or not script.only
        disk = stack.enter_context(disk_at(folder / "disk", may_fill))
        if may_fill and not disk.mounted:
            say("This user may not mount a disk, so none is filled")
        (disk.folder / "index").mkdir()
        (folder / "index").symlink_to(disk.folder / "index")
        brokers = await enter(Brokers(disk.folder, script.brokers))
        await enter(provider.simulator)
        stage = Stage(
            kafka=brokers.address,
            upstream=provider.simulator.url,
            folder=folder,
            callback_url=await enter(receiver(checker)),
            patch=Path(__file__).with_name("bug.py").read_text(),
            routes=routes_at(provider.simulator.url),
            workers=script.workers,
            gateways=script.gateways,
            kafka_settings={
                "partitions": script.partitions,
                "session_timeout_s": script.session_timeout_s,
            },
        )
        pipelines = Changes.on(stage, checker, Random(f"pipelines {script.seed}"))
        await enter(stage)
        for each in pipelines:
            await each.create()
        flood = Flood(stage, checker, Random(f"flood {script.seed}"), sampled=script.sampled)
        await enter(flood)
        callers = FeatureCallers(stage, checker, Random(f"callers {script.seed}"))
        stack.push_async_callback(lambda: end(*callers.tasks))
        faults = Faults(
            stage=stage,
            brokers=brokers,
            provider=provider,
            callers=callers,
            checker=checker,
            disk=disk,
            random=Random(script.seed),
            length_s=script.fault_s,
        )

        def pace():
            """What waits at a loss of records goes unchecked, so a slow machine gets less load.

            It never stops, or a run that has lost requests would not reach its verdict. A stall
            of Kafka, or a loss of records, can carry the true backlog past the bound.
            """
            return 0.1 if len(checker.waiting) > script.backlog else 1

        began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for kind in script.kinds:
                callers.begin(kind)
            loads = [
                flood.run(script.kafka_per_s, pace=pace),
                callers.run(script.http_per_s, script.kinds, pace=pace),
            ]
            loads += [each.run() for each in pipelines]
            loads = [group.create_task(load) for load in loads]
            for number, name in enumerate(script.only or faults.deal(script.faults), 1):
                if name not in faults.by_name:
                    continue
                await asyncio.sleep(script.pause_s)
                # The faults are spread over all of the requests.
                due = 0 if script.only else script.requests * number // (script.faults + 1)
                while checker.requests.total() < due and not checker.has_findings:
                    await asyncio.sleep(0.1)
                if checker.has_findings:
                    say(
                        "Something was wrong. The run ends, since a fault could spoil the evidence."
                    )
                    break
                say(
                    f"{time.monotonic() - began:5.0f} s {checker.requests.total():>10,} sent "
                    f"{len(checker.waiting):>8,} waiting   {name}"
                )
                checker.note(fault=name)
                await faults.by_name[name]()
                checker.note(fault_ended=name)
                done[name] += 1
            while checker.requests.total() < script.requests and not checker.has_findings:
                await asyncio.sleep(0.1)
            await end(*loads)
        await _note_failed_webhooks(stage, checker)
        await settle(checker, script.patience_s)
        for each in pipelines:
            await each.judge(script.patience_s)

        verdict = checker.verdict()
        verdict.faults, verdict.exits = done, stage.exits()
        checker.note(verdict=verdict.failures, exposed=sorted(checker.exposed))
        own = resource.getrusage(resource.RUSAGE_SELF)
        say(
            f"The run took {time.monotonic() - began:.0f} s. The harness itself used "
            f"{own.ru_utime + own.ru_stime:.0f} s of CPU, and {own.ru_maxrss // 1024} MB at most."
        )
        return verdict
