"""Full load for a long time: memory and disk must stay flat, and a kill must still heal soon."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from random import Random
from statistics import mean
from typing import NamedTuple

from carpool.schemas.settings.fields import DAY_S
from carpool.transport.broker import Broker
from carpool.transport.tasks import end
from tests.chaos.checker import Checker, Verdict
from tests.chaos.command import main
from tests.chaos.flood import Flood
from tests.chaos.overload import resident_mb
from tests.chaos.provider import Provider
from tests.chaos.run import settle
from tests.chaos.stage import Stage
from tests.rigs.cluster import eventually

_TARGET_S = 15
_FLAT_MEMORY = 1.1
# Kafka frees disk a segment at a time.
_FLAT_DISK = 1.25


@dataclass
class Script:
    minutes: float = 20  # The worker is killed half way.
    retention_s: float = 60
    memory_mb: int = 256  # Small enough for the cache to fill early, and so stop growing.
    window: int = 20_000  # Requests outstanding.
    duplicates: int = 100
    seed: int = 0


class Sample(NamedTuple):
    sent: int
    memory_mb: float
    disk_mb: float


@dataclass
class Result:
    verdict: Verdict
    halves: list[list[Sample]]  # One for each worker.
    served_again_s: float

    def levels(self, figure):
        """For each worker: the mean over the third, and over the last, quarter of its life."""
        for half in self.halves:
            values, quarter = [getattr(each, figure) for each in half], len(half) // 4
            yield mean(values[-2 * quarter : -quarter]), mean(values[-quarter:])

    @property
    def passed(self):
        flat = all(late <= early * _FLAT_MEMORY for early, late in self.levels("memory_mb"))
        # Retention keeps a span of time, so a machine that gets faster rightly uses more disk.
        pairs = zip(self.levels("disk_mb"), self.levels("sent"), strict=True)
        half_way, at_end = (disk[1] / max(1, sent[1] - sent[0]) for disk, sent in pairs)
        flat &= at_end <= half_way * _FLAT_DISK
        return self.verdict.passed and flat and self.served_again_s <= _TARGET_S

    def __str__(self):
        lines = [str(self.verdict)]
        for name in ("memory", "disk"):
            levels = (f"{early:.0f} to {late:.0f} MB" for early, late in self.levels(f"{name}_mb"))
            lines.append(f"{name:<16}{', and after the kill '.join(levels)}")
        lines.append(f"served again    {self.served_again_s:.1f} s after kill -9, of {_TARGET_S} s")
        return "\n".join(lines)


def disk_mb(folder):
    """Of the topics and the index. Kafka's own index files are sparse, so blocks are counted."""
    blocks = 0
    for path in (*folder.glob("kafka/topics/*/*"), *folder.glob("index/*")):
        with suppress(FileNotFoundError):
            blocks += path.stat().st_blocks
    return blocks * 512 / 2**20


async def run(script, folder, say=print):
    checker, halves = Checker(), []
    provider = Provider(checker, Random(script.seed))
    provider.slowest_s = 1
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        quick_cleanup = {
            "log.retention.check.interval.ms": "5000",
            "log.segment.delete.delay.ms": "1000",
        }
        broker = stack.enter_context(Broker(folder / "kafka", properties=quick_cleanup))
        await enter(provider.simulator)
        days = script.retention_s / DAY_S
        stage = Stage(
            kafka=broker.address,
            upstream=provider.simulator.url,
            folder=folder,
            gateways=0,
            timeout_s=script.retention_s,
            job_timeout_s=script.retention_s,
            worker={"memory_mb": script.memory_mb},
            kafka_settings={"partitions": 16, "retention_days": days, "audit_retention_days": days},
        )
        await enter(stage)
        flood = Flood(
            stage,
            checker,
            Random(script.seed),
            duplicates=script.duplicates,
            timeout_s=script.retention_s,
        )
        await enter(flood)
        load = asyncio.create_task(flood.run(window=script.window))
        stack.push_async_callback(end, load)

        async def watch():
            samples = []
            halves.append(samples)
            for tick in range(40):
                await asyncio.sleep(script.minutes * 60 / 2 / 40)
                sample = Sample(
                    sent=flood.sent,
                    memory_mb=resident_mb(stage.workers[0]),
                    disk_mb=disk_mb(folder),
                )
                samples.append(sample)
                if tick % 4 == 3:
                    say(
                        f"{sample.sent:>12,} sent {sample.memory_mb:6.0f} MB of memory "
                        f"{sample.disk_mb:6.0f} MB of disk"
                    )

        await watch()
        began = time.monotonic()
        await stage.remove("worker", stage.workers[0], kill=True)
        stranded = set(checker.waiting)
        await stage.start("worker")
        await eventually(lambda: stranded.isdisjoint(checker.waiting), timeout_s=300)
        served_again_s = time.monotonic() - began
        say(f"All {len(stranded):,} who waited had answers {served_again_s:.1f} s after the kill.")
        await watch()

        await end(load)
        await settle(checker, patience_s=60)
        verdict = checker.verdict()
        verdict.exits = stage.exits()
        return Result(verdict=verdict, halves=halves, served_again_s=served_again_s)


if __name__ == "__main__":
    main(Script(), run, __doc__)
