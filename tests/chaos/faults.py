"""Each fault does its harm, waits, and puts things back. None waits for Carpool to recover."""

import asyncio
import os
import signal
from functools import partial

from tests.chaos.provider import MOODS
from tests.cluster import eventually


class Faults:
    def __init__(self, stage, brokers, provider, random, length_s):
        self._stage, self._brokers, self._provider = stage, brokers, provider
        self._random, self._length_s = random, length_s
        self.by_name = {
            **{f"kill-{role}": partial(self._kill, role) for role in ("worker", "gateway")},
            **{f"freeze-{role}": partial(self._freeze, role) for role in ("worker", "gateway")},
            **{f"restart-{role}": partial(self._restart, role) for role in ("worker", "gateway")},
            "kill-all-workers": self._kill_all_workers,
            "scale-up-and-down": self._scale,
            "kill-broker": self._kill_broker,
            "freeze-broker": self._freeze_broker,
            "cut-connections": self._cut,
            "stall-connections": self._stall,
            **{f"provider-{mood}": partial(self._mood, mood) for mood in MOODS},
            "provider-down": self._provider_down,
        }

    def deal(self, count):
        """Shuffled rounds of every fault, so that even a short run has most kinds."""
        names = []
        while len(names) < count:
            names += self._random.sample([*self.by_name], len(self.by_name))
        return names[:count]

    async def _last(self, times=1):
        await asyncio.sleep(times * self._length_s * self._random.uniform(0.5, 1.5))

    def _pick(self, role):
        return self._random.choice(self._stage.parts(role))

    async def _kill(self, role):
        await self._stage.remove(role, self._pick(role), kill=True)
        await self._stage.start(role)

    async def _kill_all_workers(self):
        count = len(workers := list(self._stage.workers))
        await asyncio.gather(*(self._stage.remove("worker", each, kill=True) for each in workers))
        await asyncio.gather(*(self._stage.start("worker") for _ in range(count)))

    async def _restart(self, role):
        leaving = self._stage.remove(role, self._pick(role), kill=False)
        await asyncio.gather(leaving, self._stage.start(role))

    async def _scale(self):
        await self._stage.start("worker")
        await self._last()
        await self._stage.remove("worker", self._pick("worker"), kill=False)

    async def _freeze(self, role):
        await self._suspend(self._pick(role).process.pid)

    async def _freeze_broker(self):
        await self._suspend(self._random.choice(self._brokers.nodes).pid)

    async def _suspend(self, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            # Long enough to be given up on, so that it wakes with a successor in its place.
            await asyncio.sleep(self._stage.settings.kafka.session_timeout_s)
            await self._last()
        finally:
            os.kill(pid, signal.SIGCONT)

    async def _kill_broker(self):
        node = self._random.choice(self._brokers.nodes)
        os.kill(node.pid, signal.SIGKILL)
        await eventually(lambda: not node.alive())
        await self._last(0.5)
        await asyncio.to_thread(node.start)

    async def _cut(self):
        for _ in range(4):
            for wire in self._brokers.wires:
                wire.cut()
            await self._last(0.25)

    async def _stall(self):
        wire = self._random.choice(self._brokers.wires)
        wire.flowing.clear()
        await self._last(2)
        wire.flowing.set()

    async def _mood(self, mood):
        self._provider.mood = mood
        await self._last()
        self._provider.mood = None

    async def _provider_down(self):
        await self._provider.stop()
        await self._last()
        await self._provider.start()
