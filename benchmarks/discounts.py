"""The bill for 30 documents with 20 questions each, from 64 SDK clients, beside direct calls.

Carpool has two workers. Each provider is simulated by its documented rules, and takes a second.
"""

from carpool.workflows.simulator import PRICE
from tests.rigs.cluster import Cluster
from tests.rigs.documents import APIS, NO_CACHE, questions
from tests.rigs.sdk_questions import ask_all

from . import rig

_LATENCY_S = 1
_ECONOMY = {"x-carpool-tier": "economy"}
_ON_FLEX = "OpenAI since 5.6"


async def _measure(provider, api, url, work, **options):
    await provider.reset(prompt_cache=api.rules)
    took_s = await ask_all(api, url, work, **options)
    return (await provider.stats())["usd"], took_s


def _row(name, work, direct, through, bars):
    return {
        "provider": name,
        "work": work,
        "bill, times smaller": round(direct[0] / through[0], 2),
        "at least": bars[0],
        "time, times as long": round(through[1] / direct[1], 2),
        "at most": bars[1],
    }


async def run(kafka, folder, seed, scale=1):
    documents, rows = max(2, round(30 * scale)), []
    shared = questions(documents, 20, seed=seed)
    apis = APIS | {"no cache": NO_CACHE}
    async with rig.simulated(folder, latency_s=_LATENCY_S) as provider:
        routes = {
            f"r{number}": api.route(provider.url, models=[api.model])
            | ({"economy": "flex"} if name == _ON_FLEX else {})
            for number, (name, api) in enumerate(apis.items())
        }
        options = {"workers": 2, "processes": True, "routes": routes, "prices": {"*": PRICE}}
        async with Cluster(kafka, provider.url, folder, **options) as cluster:

            async def compare(name, label, work, bars):
                direct = await _measure(provider, apis[name], provider.url, work)
                through = await _measure(provider, apis[name], cluster.url, work)
                rows.append(_row(name, label, direct, through, bars))
                return direct

            for name in APIS:
                direct = await compare(name, "shared", shared, (3.5, 2))
                if name == _ON_FLEX:
                    flex = await _measure(
                        provider, apis[name], cluster.url, shared, headers=_ECONOMY
                    )
                    rows.append(_row(name, "shared, economy", direct, flex, (6, None)))
            apart = questions(round(10.7 * documents), 1, seed=f"{seed} apart")
            await compare("Anthropic", "nothing shared", apart, (1, 1.1))
            await _measure(provider, NO_CACHE, cluster.url, questions(8, 20, seed="to learn from"))
            await compare("no cache", "shared, once learnt", shared[: len(apart)], (1, 1.1))
    return rows
