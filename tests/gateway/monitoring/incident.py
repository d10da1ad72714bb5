"""Two workers and two tenants, with a route and a provider for each kind of trouble."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from carpool.workflows.simulator import Simulator, error_for
from tests.gateway.monitoring.browser import opened
from tests.rigs.cluster import CHAT, Cluster, chat

KEYS = {"acme": "the-key-of-acme", "zeta": "the-key-of-zeta", "admin": "the-key-of-the-admin"}
ROUTES = {
    "main": {"models": ["sim-chat", "sim-embed"]},
    "stopped": {"outage_wait_s": 0.5},
    "backed": {"fallback": [{"route": "main", "model": "sim-chat"}]},
    "limited": {},
    "paused": {},
    "keyless": {},
    "hanging": {},
    "capped": {"usd_per_day": 5},
    "single": {"max_concurrency": 1},
}
REFUSED = "a text that the provider refuses"


class Incident:
    """Each route but `main` serves one model, which has the route's name."""

    def __init__(self, cluster, providers, log_in):
        self.cluster, self.providers, self.log_in = cluster, providers, log_in

    def ask(self, prompt, model="sim-chat", tenant="acme", headers=(), **fields):
        return self.post(CHAT, chat(prompt, model=model, **fields), tenant, headers)

    def post(self, path, body, tenant="acme", headers=()):
        key = {"authorization": f"Bearer {KEYS[tenant]}"}
        return self.cluster.post(path, body, key | dict(headers))

    async def queue_jobs(self, count, model="sim-chat", tenant="acme"):
        """Returns the id of each."""
        headers = {"prefer": "respond-async"}
        jobs = [self.ask(f"job {n}", model, tenant, headers, temperature=1) for n in range(count)]
        return [each.headers["x-request-id"] for each in await asyncio.gather(*jobs)]

    async def stop_workers(self):
        await asyncio.gather(*(each.stop() for each in self.cluster.workers))
        self.cluster.workers.clear()

    async def start_workers(self):
        self.log_in("worker")
        await asyncio.gather(self.cluster.add_worker(), self.cluster.add_worker())
        self.log_in("root")
        await self.cluster.balanced(2)

    @asynccontextmanager
    async def page(self, browser, **options):
        async with opened(browser, self.cluster.url, **options) as page:
            await page.get_by_label("Admin key").fill(KEYS["admin"])
            await page.get_by_label("Admin key").press("Enter")
            await page.locator("main").wait_for()
            yield page


def _misbehave(providers):
    async def refuse(call, _):
        return error_for(call, 400) if REFUSED in (call.prompt, *call.inputs) else None

    async def pause(call, _):
        return error_for(call, 429, retry_after_s=20)

    async def hang(call, _):
        await asyncio.Event().wait()

    providers["main"].hook, providers["paused"].hook = refuse, pause
    providers["hanging"].hook = providers["single"].hook = hang
    providers["limited"].calls_per_s, providers["keyless"].api_key = 2, "another key"


@asynccontextmanager
async def incident(kafka, folder, secured=None):
    """With `secured`, each part has only the documented ACLs. `KEYS` must be in the environment."""
    async with AsyncExitStack() as stack:
        providers = {name: await stack.enter_async_context(Simulator()) for name in ROUTES}
        _misbehave(providers)
        routes = {
            name: {"base_url": f"{providers[name].url}/v1", "models": [name]} | own
            for name, own in ROUTES.items()
        }
        tenants = {name: {"api_key_env": name} for name in ("acme", "zeta")}
        own = secured.settings() | {"partitions": 16, "create_topics": False} if secured else {}
        cluster = Cluster(
            kafka,
            "",
            folder,
            workers=0,
            gateways=0,
            routes=routes,
            tenants=tenants,
            gateway={"admin_key_env": "admin"},
            prices={"capped": {"call": 5.39}, "*": {"call": 0.25}},
            workloads={"always": {"share": "always"}},
            grace_s=0.5,
            kafka_settings=own,
        )

        def log_in(user):
            if secured:
                cluster.configure(kafka=cluster.values["kafka"] | {"sasl_username": user})

        if secured:
            secured.make_topics(cluster.topics.prefix, list(tenants))
            secured.grant(cluster.topics.prefix, list(tenants))
        run = Incident(await stack.enter_async_context(cluster), providers, log_in)
        await run.start_workers()
        log_in("gateway")
        await cluster.add_gateway()
        log_in("root")
        yield run
