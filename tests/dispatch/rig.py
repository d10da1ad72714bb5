"""Real dispatchers and heartbeats on a clock that jumps, so that an hour takes a moment.

The control topic is a list with a delay, and the provider is a function. What this cannot show
(Kafka, sockets, flights with many waiters) is in the cluster tests beside it.
"""

import asyncio
import json
import random
import selectors
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import wraps
from itertools import count
from math import inf
from urllib.parse import urlsplit

import msgspec

from carpool.dispatch.call import Call
from carpool.dispatch.dispatcher import Dispatcher
from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.schemas.settings.models import Settings
from carpool.schemas.stored.control import Cluster, Report, read_message
from carpool.streams.runtime.heartbeat import Heartbeat

NOON = datetime(2030, 3, 15, 12, tzinfo=UTC).timestamp()


class _Skipping(selectors.DefaultSelector):
    """Moves the clock on by as long as the loop would have slept."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None and self.now < 10**6, "The test would wait for ever"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Skipping())

    def time(self):
        return self._selector.now


def now():
    return asyncio.get_running_loop().time()


def simulated(test):
    """Run an async test on the jumping clock. An error in any callback fails it."""

    @wraps(test)
    def run(*args, **kwargs):
        errors = []
        random.seed(kwargs.get("seed", 0))
        with asyncio.Runner(loop_factory=_Loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            try:
                return runner.run(test(*args, **kwargs))
            finally:
                assert not errors

    return run


@dataclass
class Reply:
    status: int = 200
    body: object = None  # By default, a right answer.
    headers: dict = field(default_factory=dict)
    after_s: float | None = None  # By default, the provider's latency, or less for an error.
    request_id: str = ""

    async def read(self, max_bytes):
        return json.dumps(self.body).encode()

    @property
    async def chunks(self):
        yield await self.read(inf)


def error(status, message="No.", retry_after=None, **fields):
    headers = {} if retry_after is None else {"retry-after": str(retry_after)}
    return Reply(status=status, body={"error": {"message": message, **fields}}, headers=headers)


def completion(text, tokens=(10, 10), finish_reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    usage = tokens and {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    return Reply(body={"choices": [choice], "usage": usage})


@dataclass
class Seen:
    """A call, as the provider saw it."""

    at: float
    route: str
    body: dict
    headers: dict
    running: int
    status: int = 0

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]


class Provider:
    """Stands in for `Http`. `decide` may return a reply for a call, or raise."""

    def __init__(self, decide=None, latency_s=0.2, tokens=(10, 10)):
        self.decide, self.latency_s, self.tokens = decide, latency_s, tokens
        self.calls = []
        self.pages = {}  # The reply to a GET, by path.
        self.running = 0

    def times(self, status=200):
        return [call.at for call in self.calls if call.status == status]

    @property
    def routes(self):
        return [call.route for call in self.calls]

    async def close(self):
        pass

    @asynccontextmanager
    async def open(self, url, headers, body, connect_s, read_s):
        if body is None:
            yield self.pages.get(urlsplit(url).path, Reply(404))
            return
        self.running += 1
        try:
            await asyncio.sleep(random.uniform(0.001, 0.005))
            call = Seen(
                at=now(),
                route=urlsplit(url).hostname,
                body=json.loads(body),
                headers=headers,
                running=self.running,
            )
            self.calls.append(call)
            reply = (self.decide and self.decide(call)) or Reply()
            call.status, reply.body = reply.status, reply.body or self._answer(call)
            usual_s = self.latency_s if reply.status == 200 else 0.005
            await asyncio.sleep(usual_s if reply.after_s is None else reply.after_s)
            yield reply
        finally:
            self.running -= 1

    def _answer(self, call):
        if "input" in call.body:
            return {"data": [{"embedding": [len(text)]} for text in call.body["input"]]}
        return completion(call.prompt, self.tokens).body


class Request(Call, kw_only=True, dict=True):
    """A flight with one waiter. Await it for its answer, or for the fault that ended its wait."""

    patient: bool = True
    done: asyncio.Future = msgspec.field(default_factory=asyncio.Future)
    ended_at: float = 0

    def __await__(self):
        return self.done.__await__()

    def end(self, outcome):
        self.wanted, self.soonest, self.ended_at = False, inf, now()
        self.done.set_result(outcome)


class Owner:
    """Ends each request as a flight would end its one waiter."""

    def on_answer(self, call, answer):
        call.end(answer)

    def on_delay(self, call, until, why):
        call.end(why)

    def on_outage(self, call, why):
        if call.wanted and not call.patient:
            call.end(why)

    def on_attempt(self, call, attempt):
        pass

    def on_dropped(self, call):
        pass

    async def before_acting(self, call):
        return True


class Worker:
    """A dispatcher and its heartbeat, with its own view of the control topic."""

    def __init__(self, rig, name):
        self.cluster = Cluster()
        self.log = deque()  # Messages on their way to this worker.
        self.alive = True
        self._rig = rig
        for at, data in rig.log:
            self.cluster.apply(read_message(data), at)
        self.heartbeat = Heartbeat(worker=name, publish=self._publish, describe=lambda report: None)
        self.dispatcher = Dispatcher(
            settings=rig.settings,
            owner=Owner(),
            cluster=self.cluster,
            worker=name,
            publish=self._publish,
            on_news=self.heartbeat.hurry,
            http=rig.provider,
            clock=rig.clock,
        )
        self._beating = asyncio.create_task(self.heartbeat.run(self.dispatcher))

    def _publish(self, message):
        if self.alive:
            self._rig.publish(msgspec.json.encode(message))

    def read_one(self):
        message = read_message(self.log.popleft())
        self.cluster.apply(message, self._rig.clock())
        if self.alive and isinstance(message, Report):
            self.heartbeat.hear(message, self.dispatcher)

    async def stop(self, killed=False):
        self.alive = not killed
        self._rig.workers.remove(self)
        self._beating.cancel()
        await self.dispatcher.close()
        self.heartbeat.beat(self.dispatcher)


class Rig:
    """`main` holds the settings of the route `main`, and `backup` those of a second route."""

    def __init__(self, provider, workers=1, main=(), backup=None, **values):
        routes = {"main": dict(main)} | ({} if backup is None else {"backup": backup})
        routes = {name: {"base_url": f"http://{name}/v1"} | own for name, own in routes.items()}
        self.settings = Settings.model_validate({"routes": routes} | values)
        self.planner = Planner(self.settings.policy())
        self.provider, self.log, self.workers = provider, [], []
        self._count, self._numbers = workers, count(1)

    async def __aenter__(self):
        for _ in range(self._count):
            await self.add_worker()
        await asyncio.sleep(1.5)
        return self

    async def __aexit__(self, *_):
        for worker in list(self.workers):
            await worker.stop()

    async def add_worker(self):
        worker = Worker(self, name=f"{random.getrandbits(48):012x}")
        self.workers.append(worker)
        await worker.dispatcher.start()

    def clock(self):
        return NOON + now()

    def publish(self, data):
        self.log.append((self.clock(), data))
        for worker in self.workers:
            worker.log.append(data)
            asyncio.get_running_loop().call_later(random.uniform(0.003, 0.03), worker.read_one)

    def send(self, body=(), worker=0, url="/v1/chat/completions", timeout_s=inf, **options):
        """`worker` counts round. Other arguments are the request's options."""
        name = f"r{next(self._numbers)}"
        asked = {"messages": [{"role": "user", "content": name}]} if "chat" in url else {}
        patient = options.pop("wait_for_route", True)
        body = json.dumps({"model": "m"} | asked | dict(body)).encode()
        plan = self.planner.plan(wire.write_options({"url": url} | options), body)
        request = Request(id=name, plan=plan, priority=plan.resolved.priority, patient=patient)
        request.soonest = self.clock() + timeout_s
        self.workers[worker % len(self.workers)].dispatcher.submit(request)
        return request

    def embed(self, text, worker=0, **options):
        return self.send({"input": text}, worker=worker, url="/v1/embeddings", **options)

    async def ask(self, body, **options):
        """Whether it was answered. As over Kafka, its inputs come in pieces, to any worker."""
        workers, texts = len(self.workers), body.get("input")
        if texts is None:
            requests = [self.send(body, worker=random.randrange(workers), **options)]
        else:
            requests = []
            for partition in range(min(4, len(texts))):
                await asyncio.sleep(partition and random.uniform(0, 0.001 + len(texts) * 2e-5))
                for text in texts[partition::4]:
                    requests.append(self.embed(text, random.randrange(workers), **options))
                    requests[-1].request_inputs = len(texts)
        # Shielded, since a caller that is cancelled leaves its request to the dispatcher.
        outcomes = asyncio.gather(*(request.done for request in requests))
        return set(codes(await asyncio.shield(outcomes))) == {"ok"}

    async def burst(self, size, spread=True, **options):
        """Send so many at once, `spread` over the workers, and return their outcomes."""
        requests = [self.send(worker=n * spread, **options) for n in range(size)]
        return [await request for request in requests]


def codes(outcomes):
    """`ok`, or the error's code, of each answer or fault."""
    faults = (getattr(outcome, "error", outcome) for outcome in outcomes)
    return [fault.code if fault else "ok" for fault in faults]


def most_within(times, span_s):
    """The most events in any span of this length."""
    recent, most = deque(), 0
    for at in sorted(times):
        recent.append(at)
        while recent[0] <= at - span_s:
            recent.popleft()
        most = max(most, len(recent))
    return most
