"""A run with every kind of request in it, and ways to read what Carpool made of it."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from carpool.schemas.stored.audit import Attempt, AuditRecord, Outcome
from carpool.transport.outbox import Outbox
from carpool.workflows.simulator import Simulator, answer_body, error_for
from tests.rigs.cluster import CHAT, Cluster, chat, eventually

EMBED = "/v1/embeddings"
MARKUP = '<img src=x onerror="window.ran=1"><b>boss</b>'
SECRET = "a prompt that nobody else may read"
TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
# A dollar a token, so that money can be checked against the provider's count of tokens.
PRICES = {"sim-*": {"input": 1e6, "output": 1e6}}
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA, "strict": True}}


class Scrape:
    """The samples of some processes' `/metrics`."""

    def __init__(self, texts):
        self.texts = texts
        families = [each for text in texts for each in text_string_to_metric_families(text)]
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        """The sum of a metric's samples that have these labels. There must be one."""
        found = [s for s in self.named(name) if labels.items() <= s.labels.items()]
        assert found, f"There is no {name} with {labels}"
        return sum(sample.value for sample in found)

    def named(self, name):
        return [sample for sample in self.samples if sample.name == f"carpool_{name}"]

    def by(self, name, label):
        """A metric's totals for each value of a label, without those that are zero."""
        counts = Counter()
        for sample in self.named(name):
            counts[sample.labels[label]] += sample.value
        return dict(+counts)


async def scrape(cluster, parts=None):
    texts = []
    for part in parts or (*cluster.workers, *cluster.gateways):
        async with cluster.http.get(f"{part.url}/metrics") as response:
            assert response.status == 200
            texts.append(await response.text())
    return Scrape(texts)


async def scrape_until(cluster, check):
    """The first scrape that passes the check."""

    async def passes():
        found = await scrape(cluster)
        return check(found) and found

    return await eventually(passes)


async def state_until(cluster, check, span_s=300, gateway=0):
    """The dashboard's first fully loaded state that passes the check."""

    async def passes():
        state = (await cluster.get(f"/dashboard/state?span_s={span_s}", gateway=gateway)).json
        return not state["loading"] and check(state) and state

    return await eventually(passes)


def event(id, body, url=CHAT, **fields):
    return {"v": 1, "id": id, "caller": "script", "url": url, "body": body} | fields


def flight(number, at, waiters=1, **fields):
    results = ["called", *["joined"] * (waiters - 1)]
    told = [Outcome("c", f"{number}-{n}", result) for n, result in enumerate(results)]
    attempt = Attempt(
        id=f"a{number}", route="main", model="m", at=at, waited_s=0, result="answered", tokens_in=10
    )
    fields = {"fingerprint": f"{number:064x}", "flight": f"f{number}", "fan_out": waiters} | fields
    return AuditRecord(
        v=1,
        kind="flight",
        at=at,
        tenant="default",
        requests=told,
        action="cached",
        attempts=[attempt],
        **fields,
    )


async def write_audit(cluster, values):
    outbox = Outbox(cluster.connection)
    await outbox.start()
    for value in values:
        outbox.send(cluster.topics.audit, 0, None, value)
    await outbox.flush()
    await outbox.close()


class MixedRun:
    """Sends the requests, and keeps what the metrics and the dashboard should then show."""

    def __init__(self, cluster, provider):
        self.cluster, self.provider = cluster, provider
        # A request that a gateway splits is counted once for each of its inputs.
        self.results = Counter(called=13, joined=11, cached=8, error=3, expired=1)
        self.broken = None  # The call whose answer broke its contract, and was paid for.
        self._release, self._tries = asyncio.Event(), Counter()

    @property
    def tokens(self):
        """In and out, as the provider counted them."""
        stats, broken = self.provider.stats, self.broken
        return (
            stats.prompt_tokens + broken.prompt_tokens,
            stats.completion_tokens + broken.completion_tokens,
        )

    def tokens_of(self, prompt):
        return next(call.total_tokens for call in self.provider.calls if call.prompt == prompt)

    async def _hook(self, call, _):
        self._tries[call.prompt] += 1
        first = self._tries[call.prompt] == 1
        if call.prompt == "popular":
            await self._release.wait()
        elif call.prompt == "throttled" and first:
            return error_for(call, 429, retry_after_s=0.05)
        elif call.prompt == "typed" and first:
            self.broken, call.text = call, '{"n": "one"}'
            return web.json_response(answer_body(call))
        elif call.prompt == SECRET:
            return error_for(call, 400)
        return None

    async def run(self):
        cluster, post = self.cluster, self.cluster.post
        self.provider.hook = self._hook
        burst = asyncio.gather(*(post(CHAT, chat("popular"), gateway=n) for n in range(12)))
        self.while_held = await scrape_until(
            cluster, lambda found: found.total("waiters") == 12 and found.total("running_calls")
        )
        self._release.set()
        self.popular = (await burst)[0].headers["x-carpool-fingerprint"]
        for n in range(4):  # From the gateways' caches.
            await post(CHAT, chat("popular"), gateway=n)
        for n in range(3):
            await post(CHAT, chat("sampled", temperature=1), gateway=n)
        self.keyed = [await post(CHAT, chat("keyed"), {"idempotency-key": "k"}) for _ in range(3)]
        await post(CHAT, chat("streamed", stream=True, stream_options={"include_usage": True}))
        await post(CHAT, chat("typed", response_format=_FORMAT))
        self.throttled = await post(CHAT, chat("throttled"), {"traceparent": TRACE})
        await post(EMBED, {"model": "sim-embed", "input": ["ant", "bee", "cat"]})
        await post(EMBED, {"model": "sim-embed", "input": ["ant", "dog"]})
        await post(CHAT, b"not JSON")
        await cluster.produce(
            event("again", chat("popular")),
            event("many", {"model": "sim-embed", "input": ["eel", "fox", "gnu"]}, EMBED),
            event("late", chat("late"), timeout_s=0),
            event("refused", chat(SECRET), caller=MARKUP),
            b"{",
        )
        await scrape_until(cluster, lambda s: s.total("requests_total") >= self.results.total())


@asynccontextmanager
async def mixed_run(kafka, folder, **options):
    async with (
        Simulator() as provider,
        Cluster(kafka, provider.url, folder, prices=PRICES, **options) as cluster,
    ):
        run = MixedRun(cluster, provider)
        await run.run()
        yield run
