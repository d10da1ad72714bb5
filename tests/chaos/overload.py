"""Queue distinct requests with the provider down: memory must hold, and all must drain."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random

import psutil

from carpool.transport.broker import Broker
from carpool.transport.tasks import end
from tests.chaos.checker import Checker, Verdict
from tests.chaos.command import main
from tests.chaos.flood import Flood
from tests.chaos.provider import Provider
from tests.chaos.run import settle
from tests.chaos.stage import TENANTS, Stage, key_of
from tests.rigs.cluster import CHAT, chat, eventually


@dataclass
class Script:
    requests: int = 1_000_000
    duplicates: int = 1  # Requests for each prompt.
    memory_mb: int = 512
    max_backlog: int = 100_000
    seed: int = 0


@dataclass
class Result:
    script: Script
    verdict: Verdict
    peak_mb: float
    shed: bool
    drain_s: float

    @property
    def passed(self):
        within = self.peak_mb <= self.script.memory_mb
        return self.verdict.passed and not self.verdict.errors and within and self.shed

    def __str__(self):
        return (
            f"{self.verdict}\n"
            f"peak memory     {self.peak_mb:>9.0f} MB   of {self.script.memory_mb} MB\n"
            f"gateway shed    {'yes' if self.shed else 'no':>12}\n"
            f"drained in      {self.drain_s:>10.0f} s"
        )


def resident_mb(part):
    return psutil.Process(part.process.pid).memory_info().rss / 2**20


async def run(script, folder, say=print):
    checker, peaks = Checker(), [0]
    provider = Provider(checker, Random(script.seed))
    provider.slowest_s = 0
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        broker = stack.enter_context(Broker(folder / "kafka"))
        await enter(provider.simulator)
        stage = Stage(
            kafka=broker.address,
            upstream=provider.simulator.url,
            folder=folder,
            worker={"memory_mb": script.memory_mb},
            gateway={"max_backlog": script.max_backlog},
            kafka_settings={"partitions": 16},
            route={},
        )
        await enter(stage)
        flood = await enter(
            Flood(stage, checker, Random(script.seed), duplicates=script.duplicates)
        )

        async def watch():
            for tick in range(2**31):
                peaks.append(max(map(resident_mb, stage.workers), default=0))
                if tick % 100 == 99:
                    say(f"{len(checker.waiting):>10,} waiting {peaks[-1]:6.0f} MB")
                await asyncio.sleep(0.1)

        async def all_are_held():
            reports = await stage.reports()
            return sum(each.waiters + sum(each.backlog.values()) for each in reports) >= flood.sent

        stack.push_async_callback(end, asyncio.create_task(watch()))
        await provider.simulator.stop()
        while flood.sent < script.requests:
            await flood.send(min(5000, script.requests - flood.sent))
        await eventually(all_are_held, timeout_s=600)
        await asyncio.sleep(0.5)  # For the gateway to hear the same report.
        refused = await stage.post(
            CHAT, chat("more"), {"authorization": f"Bearer {key_of(TENANTS[0])}"}
        )
        shed = refused.status == 503 and "retry-after" in refused.headers

        say("All are queued. The worker is killed, and its successor must hold them too.")
        await stage.remove("worker", stage.workers[0], kill=True)
        await stage.start("worker")
        await eventually(all_are_held, timeout_s=600)

        say("The provider is back.")
        began = time.monotonic()
        await provider.simulator.start()
        await settle(checker, patience_s=180)
        verdict = checker.verdict()
        verdict.exits = stage.exits()
        return Result(
            script=script,
            verdict=verdict,
            peak_mb=max(peaks),
            shed=shed,
            drain_s=time.monotonic() - began,
        )


if __name__ == "__main__":
    main(Script(), run, __doc__)
