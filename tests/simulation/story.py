"""One seeded run: mixed requests, every step in a random order, and faults between any two."""

import random
import sys

from carpool.schemas.events import wire
from carpool.schemas.events.topics import partition_of
from tests.rigs.cluster import CHAT, chat

from . import topic
from .checks import check
from .driver import Driver, Injected

MAX_WAITERS = 6
SKEW_S = 0.3
_STEPS = 700
# These can be entered by the garbage collector, which ignores what they raise.
_NOT_INTAKE = ("<genexpr>", "checkpoint")
_HOOK = {
    "scheme": "github",
    "secret_env": "UNUSED",
    "tenant": "a",
    "body": {},
    "callback_url": "http://127.0.0.1/done",
    "callback_secret_env": "UNUSED",
}


class Story:
    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        sharing = {"window_ms": chance.choice([0, 100]), "cache_ttl_s": chance.choice([0, 2, 120])}
        self.driver = Driver(
            partitions=chance.choice([1, 3]),
            memory=chance.choice([60_000, 2**28]),
            sharing=sharing | {"max_waiters": MAX_WAITERS},
            tenants={"a": {}, "b": {}},
            webhooks={"hook": _HOOK, "home": _HOOK | {"scheme": "hmac", "header": "x-signature"}},
            pipelines=topic.settings(tenant="b", burst=chance.choice(["latest", "each", "all"])),
            grace_s=chance.choice([1, 3600]),
        )
        self.topic = topic.Topic(self.driver)
        self.driver.new_worker(self._skew())
        faults = [self.crash, self.freeze, self.move]
        self.faults = chance.sample(faults, chance.randint(0, len(faults)))
        rare = [self.lose_tails, self.raise_in_intake, self.damage_index, self.fill_disk]
        self.rare_faults = [fault for fault in rare if chance.random() < 0.4]
        self.exposed = set()  # Requests that were written before Kafka lost something.
        self.sent, self.cancelled, self.frozen, self.happened = [], set(), [], set()

    def run(self):
        steps = {self.request: 12, self.repeat: 2, self.cancel: 0.5, self.wait: 8, self.work: 100}
        steps |= {self.thaw: 2} | dict.fromkeys(self.faults, 1)
        steps |= {self.change_state: 1, self.column: 3} | dict.fromkeys(self.rare_faults, 0.5)
        steps |= {self.change_key: 4, self.feed: 3}
        for step in self.chance.choices(list(steps), list(steps.values()), k=_STEPS):
            step()
        self.topic.feed()
        self._calm()
        check(self)
        self.topic.check(self.happened)

    def _calm(self):
        driver = self.driver
        while self.frozen:
            self.thaw()
        for worker in driver.workers:
            self._tell(worker)
        # Long enough for a lease to run out, and short of a patient request's deadline.
        for seconds in [0.2] * 20 + [60] * 5 + [3600] + [60] * 5 + [0.2] * 20:
            driver.advance(seconds)
            while any(each.calls.running or each.callbacks for each in driver.workers):
                driver.answer()
                for worker in driver.workers:
                    while worker.callbacks:
                        worker.call_back()
                driver.settle()
        for worker in driver.workers:
            worker.checkpoint(exact=True)

    # Callers

    def request(self):
        chance = self.chance
        # Past 4 KB, the table names a body by its offset.
        prompt = f"p{chance.randrange(5)}" + chance.choice(["", "", "", "x" * 5000])
        event = {"url": CHAT, "body": chat(prompt), "tenant": chance.choice("ab")}
        event |= {"timeout_s": chance.choice([1, 5, 20_000, 20_000]), "caller": chance.choice("xy")}
        event |= {"priority": chance.choice([1, 5]), "grouped": chance.random() < 0.3}
        match chance.choice(["plain"] * 4 + ["sampled", "stream", "acts", "embed", "key", "hook"]):
            case "sampled":
                event["body"] = chat(prompt, temperature=1)
            case "stream":
                event["body"] = chat(prompt, stream=True)
            case "acts":
                body = {"model": "m", "input": f"act {len(self.sent)}", "conversation": "c"}
                event |= {"url": "/v1/responses", "body": body}
            case "embed":
                texts = [f"t{chance.randrange(6)}" for _ in range(chance.randint(1, 3))]
                event |= {"url": "/v1/embeddings", "body": {"model": "m", "input": texts}}
            case "key":
                number = chance.randrange(3)
                name = chance.choice(["idempotency_key", "job"])
                body = chat(f"k{number + (chance.random() < 0.1)}", temperature=1)
                event |= {name: f"{name}{number}", "body": body}
            case "hook":
                version = len(self.sent) + chance.randint(0, 5)
                source = {
                    "webhook": "hook",
                    "entity": f"e{chance.randrange(2)}",
                    "version": version,
                }
                event |= {"tenant": "a", "caller": "webhook:hook", "timeout_s": 20_000}
                event["source"] = source | {"delivery": f"d{len(self.sent)}"}
        self.sent.append(self.driver.write(event, chance.choice(self.driver.numbers)))

    def column(self):
        chance = self.chance
        texts = [f"t{chance.randrange(12)}" for _ in range(chance.randint(1, 8))]
        texts[0] += chance.choice(["", "", "x" * 5000])
        fields = {"timeout_s": chance.choice([1, 5, 20_000, 20_000]), "caller": chance.choice("xy")}
        fields |= {"priority": chance.choice([1, 5]), "refresh": chance.random() < 0.1}
        self.sent.append(self.driver.write_column(texts, chance.choice("ab"), **fields))

    def change_state(self):
        """A home-made sender, whose events have no id, no version and often the same bytes."""
        driver, state = self.driver, self.chance.choice(["open", "closed", "shut" + "x" * 5000])
        source = {"webhook": "home", "entity": "door", "delivery": state[:4], "digest": state[:4]}
        event = {"id": state[:4], "caller": "webhook:home", "tenant": "a", "timeout_s": 20_000}
        event |= {"url": CHAT, "body": chat(state), "source": source}
        ticket = driver.planner.resolve_options(
            wire.write_options({"tenant": "a", "source": source})
        ).ticket
        driver.now += 0.001
        self.sent.append(driver.write(event, partition_of(ticket, len(driver.numbers))))

    def change_key(self):
        chance = self.chance
        text = chance.choice([None, "t0", f"t{chance.randrange(12)}", "t" + "x" * 5000])
        self.topic.add(*self.topic.versions.next(f"k{chance.randrange(3)}", text))

    def feed(self):
        """Now and then as a feeder does that has crashed before its commit."""
        if self.chance.random() < 0.2:
            self.topic.position = max(0, self.topic.position - self.chance.randint(1, 8))
        self.topic.feed(self.chance.randint(1, 6))

    def repeat(self):
        """As a producer does that has missed an acknowledgement."""
        if self.sent:
            driver, sent = self.driver, self.chance.choice(self.sent[-10:])
            if sent.event["caller"] == "webhook:home":
                return  # It would count as a new event.
            place = driver.topics.requests, self.chance.choice(driver.numbers)
            driver.log.append(*place, None, wire.encode(sent.event), int(sent.at * 1000))

    def cancel(self):
        if self.sent:
            self.cancelled.add(sent := self.chance.choice(self.sent[-5:]))
            own = {name: sent.event[name] for name in ("id", "caller", "tenant")}
            self.driver.write(own | {"kind": "cancel"})

    def wait(self):
        self.driver.now += self.chance.choice([0.01, 0.1, 0.5])

    # Workers

    def work(self):
        chance = self.chance
        worker = chance.choice(self.driver.workers)
        calls, roll = worker.calls, chance.random()
        if roll < 0.2 and worker.partitions:
            worker.read(chance.choice(list(worker.partitions)), chance.randint(1, 5))
        elif roll < 0.45 and worker.outbox.queues:
            worker.outbox.deliver(chance.choice(list(worker.outbox.queues)), chance.randint(0, 3))
        elif roll < 0.65:
            worker.step_checkpoint()
        elif roll < 0.75 and calls.queued:
            calls.start(chance.choice(list(calls.queued)))
        elif roll < 0.87 and calls.running:
            call = chance.choice(calls.running)
            if call.number and not call.text and not call.cancelled and chance.random() < 0.1:
                calls.retry(call)
            else:
                calls.advance(call, fails=chance.random() < 0.05)
        elif roll < 0.9 and worker.callbacks:
            worker.call_back(chance.choice(["", "", "HTTP 500"]))
        else:
            steps = [worker.tick, worker.unpark, worker.follow_results, worker.warm_up]
            chance.choice([*steps, worker.retake_failed])()
        if chance.random() < 0.02:
            self._tell(worker)
        for partition in worker.partitions.values():
            for flight in partition.flights.by_key.values():
                assert flight.count <= MAX_WAITERS + bool(flight.plan.resolved.ticket)

    def _skew(self):
        return self.chance.uniform(-SKEW_S, SKEW_S)

    def _lost(self, worker):
        return [n for n in worker.partitions if self.driver.log.owners[n] is not worker]

    def _tell(self, worker):
        """Let a worker find out that it was replaced."""
        for number in self._lost(worker):
            worker.disown(number)

    def _replace(self, gone=None):
        driver = self.driver
        driver.workers.remove(gone := gone or self.chance.choice(driver.workers))
        driver.new_worker(self._skew())
        for number in set(gone.partitions) - set(self._lost(gone)):
            self._give(number)
        return gone

    def _give(self, number):
        self._tell(heir := self.chance.choice(self.driver.workers))
        heir.take_over(number, warm=self.chance.random() < 0.7)

    def crash(self):
        self.happened.add("crash")
        self._replace()

    def freeze(self):
        self.happened.add("freeze")
        self.frozen.append(self._replace())

    def thaw(self):
        if self.frozen:
            self.driver.workers.append(self.frozen.pop())

    def move(self):
        self.happened.add("move")
        number = self.chance.choice(self.driver.numbers)
        self._tell(owner := self.driver.log.owners[number])
        owner.retake_failed()
        owner.hand_over(number)
        self._give(number)

    def _stop_everything(self):
        self.happened.add("crash")
        driver, self.frozen = self.driver, []
        driver.workers.clear()
        for _ in range(2):
            driver.new_worker(self._skew())

    def lose_tails(self):
        """Any logs lose their ends, and new requests may take those offsets before anyone looks."""
        chance, driver = self.chance, self.driver
        self.happened.add("loss")
        self.exposed.update(self.sent)
        for worker in (*driver.workers, *self.frozen):
            worker.finish_checkpoint()
        share = chance.choice([0.1, 0.5, 1])
        for place in [*driver.log.records, *(("offsets", n) for n in driver.numbers)]:
            if chance.random() < share:
                driver.cut(*place, count=chance.choice([1, 3, 10, 1000]))
                self.happened.add(f"loss of {place[0]}")
        for _ in range(chance.choice([0, 0, 15])):
            self.request()
        if chance.random() < 0.5:
            self._stop_everything()
            for number in driver.numbers:
                self._give(number)
        for worker in (*driver.workers, *self.frozen):
            worker.disturbed = True

    def raise_in_intake(self):
        """A bug strikes in whichever function a worker calls some time from now."""
        self.happened |= {"bug", "crash"}
        worker, countdown = self.chance.choice(self.driver.workers), self.chance.randrange(150)

        def strike(frame, event, _):
            nonlocal countdown
            ours = frame.f_globals.get("__name__", "").startswith("carpool.")
            countdown -= event == "call" and ours and frame.f_code.co_name not in _NOT_INTAKE
            if countdown < 0:
                raise Injected(frame.f_code.co_qualname)

        for _ in range(3):
            self.request()
        sys.setprofile(strike)
        try:
            for number in worker.partitions:
                worker.read(number)
            worker.unpark()
            for partition in worker.partitions.values():
                partition.tick(worker.now())
        except Injected:  # No record was to blame, so the worker stops.
            self._replace(worker)
        finally:
            sys.setprofile(None)

    def damage_index(self):
        self.chance.choice(self.driver.workers).index.damaged = True

    def fill_disk(self):
        """Kafka takes part of what is being written and then nothing, until all is restarted."""
        for worker in self.driver.workers:
            for place in list(worker.outbox.queues):
                if self.chance.random() < 0.5:
                    worker.outbox.deliver(place, self.chance.randint(1, 3))
        self._stop_everything()
        self.driver.now += 0.5
        for number in self.driver.numbers:
            self._give(number)
