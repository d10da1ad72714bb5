"""Each fault does its harm, waits, and puts things back. None waits for Carpool to recover."""

import asyncio
import os
import signal
from functools import partial

from tests.chaos.flood import CALLER
from tests.chaos.provider import MOODS
from tests.chaos.routes import LIMITED
from tests.chaos.stage import TENANTS
from tests.rigs.cluster import eventually
from tests.rigs.damage import cut, pages, segments, zero_page


class Faults:
    def __init__(self, *, stage, brokers, provider, callers, checker, disk, random, length_s):
        """`length_s` is about how long each fault lasts."""
        self._stage = stage
        self._brokers = brokers
        self._provider = provider
        self._callers = callers
        self._checker = checker
        self._disk = disk
        self._random = random
        self._length_s = length_s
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
            "lose-tails": self._lose_tails,
            "raise-in-intake": self._raise_in_intake,
            "damage-index": self._damage_index,
            "flex-full": self._flex_full,
            "reload": self._reload,
            "reload-broken": self._reload_broken,
            "cancel-tenant": self._cancel_tenant,
            "cancel-caller": self._cancel_caller,
            **({"fill-disk": self._fill_disk} if disk.mounted else {}),
        }

    def deal(self, count):
        """Shuffled rounds of every fault, so that even a short run has most kinds."""
        names = []
        while len(names) < count:
            names += self._random.sample([*self.by_name], len(self.by_name))
        return names[:count]

    async def _let_it_last(self, times=1):
        await asyncio.sleep(times * self._length_s * self._random.uniform(0.5, 1.5))

    def _pick(self, role):
        return self._random.choice(self._stage.parts(role))

    async def _kill(self, role):
        await self._stage.remove(role, self._pick(role), kill=True)
        await self._stage.start(role)

    async def _kill_all_workers(self):
        workers = list(self._stage.workers)
        await asyncio.gather(*(self._stage.remove("worker", each, kill=True) for each in workers))
        await asyncio.gather(*(self._stage.start("worker") for _ in workers))

    async def _restart(self, role):
        leaving = self._stage.remove(role, self._pick(role), kill=False)
        await asyncio.gather(leaving, self._stage.start(role))

    async def _scale(self):
        await self._stage.start("worker")
        await self._let_it_last()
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
            await self._let_it_last()
        finally:
            os.kill(pid, signal.SIGCONT)

    async def _kill_broker(self):
        node = self._random.choice(self._brokers.nodes)
        os.kill(node.pid, signal.SIGKILL)
        await eventually(lambda: not node.alive())
        await self._let_it_last(times=0.5)
        await asyncio.to_thread(node.start)

    async def _cut(self):
        for _ in range(4):
            for wire in self._brokers.wires:
                wire.cut()
            await self._let_it_last(times=0.25)

    async def _stall(self):
        wire = self._random.choice(self._brokers.wires)
        wire.flowing.clear()
        await self._let_it_last(times=2)
        wire.flowing.set()

    async def _mood(self, mood):
        self._provider.mood = mood
        await self._let_it_last()
        self._provider.mood = None

    async def _provider_down(self):
        await self._provider.stop()
        await self._let_it_last()
        await self._provider.start()

    async def _flex_full(self):
        self._provider.simulator.flex = "full"
        await self._let_it_last()
        self._provider.simulator.flex = "open"

    async def _reload(self):
        """The pool's first route gets its address spelt otherwise, so its work is planned anew."""
        routes = self._stage.values["routes"]
        url, hosts = routes["first"]["base_url"], ["127.0.0.1", "localhost"]
        url = url.replace(*(hosts if hosts[0] in url else hosts[::-1]))
        first = routes["first"] | {"base_url": url, "max_concurrency": self._random.randint(1, 3)}
        self._stage.configure(routes=routes | {"first": first})
        await self._stage.reload("reloaded")

    async def _reload_broken(self):
        good = self._stage.config.read_text()
        broken = self._random.choice([f"{good}\n[[", f"no_such_setting = 1\n{good}"])
        self._stage.config.write_text(broken)
        await self._stage.reload("refused")
        await self._let_it_last(times=0.5)
        self._stage.configure()

    async def _cancel_tenant(self):
        for _ in range(3):  # So that it has a queue.
            self._callers.begin("limited")
        await self._cancel("limited-", "--tenant", LIMITED)

    async def _cancel_caller(self):
        """Nothing else of that tenant's may end, nor the same caller's under the other tenant."""
        tenant = self._random.choice(TENANTS)
        await self._cancel(f"{tenant}.", "--tenant", tenant, "--caller", CALLER)

    async def _cancel(self, names_start, *flags):
        with self._checker.cancelling(names_start):
            ran = await self._stage.cli("cancel", *flags)
        self._checker.note(cancel=flags, status=ran.code, said=ran.out + ran.err)
        self._checker.features["cancels that were made"] += ran.code == 0

    async def _lose_tails(self):
        """Every broker loses the ends of the same logs, with or without the workers going down."""
        random, stage, nodes = self._random, self._stage, self._brokers.nodes
        topics = stage.topics
        names = [topics.requests, topics.journal, topics.results, topics.kept, topics.audit]
        names += [topics.control, *map(topics.replies, TENANTS), "__consumer_offsets"]
        names += map(topics.transient, TENANTS)
        names = [topics.requests] * random.randrange(2) + random.sample(names, random.randint(1, 6))
        await self._stop_brokers()
        await asyncio.sleep(0.2)  # For acknowledgements that were on their way.
        guards = topics.journal in names or topics.kept in names
        self._checker.kafka_lost_records(guards, commits="__consumer_offsets" in names)
        for topic in names:
            for partition in range(stage.settings.kafka.partitions):
                lost_bytes = random.choice([0, 100, 10_000, 300_000])
                for node in nodes:
                    for segment in segments(node, topic, partition):
                        cut(segment, lost_bytes)
        workers = list(stage.workers) if random.random() < 0.5 else []
        await asyncio.gather(*(stage.remove("worker", each, kill=True) for each in workers))
        await self._start_brokers()
        await asyncio.gather(*(stage.start("worker") for _ in workers))

    async def _stop_brokers(self):
        nodes = self._brokers.nodes
        await asyncio.gather(*(asyncio.to_thread(node.stop, grace_s=0) for node in nodes))

    async def _start_brokers(self):
        await asyncio.gather(*(asyncio.to_thread(node.start) for node in self._brokers.nodes))

    async def _raise_in_intake(self):
        for _ in range(5):
            self._checker.bugs += 1
            self._pick("worker").signal(signal.SIGUSR1)
            await self._let_it_last(times=0.3)

    async def _damage_index(self):
        for file in (self._stage.folder / "index").glob("*.sqlite*"):
            for _ in range(5 if pages(file) and not file.name.endswith("-shm") else 0):
                zero_page(file, self._random.randrange(pages(file)))
        await self._let_it_last()
        await self._kill("worker")  # The next one has none of the pages in memory.

    async def _fill_disk(self):
        """Brokers halt, and so may a worker. Each must say which disk is full."""
        stage, nodes, named = self._stage, self._brokers.nodes, f"The disk at {self._disk.folder}"
        self._disk.fill()
        try:
            halted = await eventually(lambda: [node for node in nodes if not node.alive()])
            await self._let_it_last()
            assert all(named in node.why_disk_failed() for node in halted)
        finally:
            self._disk.make_room()
        await self._stop_brokers()
        await self._start_brokers()
        for worker in list(stage.workers):
            if worker.process.returncode is not None and named in worker.log.read_text():
                stage.workers.remove(worker)
                await stage.start("worker")
