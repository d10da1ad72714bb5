"""The routes of a run. Each has a key of its own, by which the provider knows who is calling."""

from tests.rigs.documents import APIS

READ_TIMEOUT_S = 10
FLEX, BATCHED, POOLED = "sim-flex", "sim-batch", "sim-pooled"
CACHING = [APIS[name] for name in ("Anthropic", "OpenAI since 5.6", "OpenAI before 5.6")]
PREFIX_TOKENS = 1500
MODELS = [FLEX, BATCHED, POOLED, *(api.model for api in CACHING)]
# A tenant whose bursts are far over its own limit.
LIMITED, LIMITED_CALLS = "green", 2


def routes_at(url):
    """`main` is last, and serves every model that the others do not name."""
    openai = {"base_url": f"{url}/v1"}
    routes = {
        "claude": CACHING[0].route(url, models=[CACHING[0].model]),
        "flex": openai | {"models": [FLEX], "economy": ["flex"]},
        "batch": openai | {"models": [BATCHED], "economy": ["batch"], "batch_min_s": 600},
        "first": openai | {"models": [POOLED], "pool": "twins", "max_concurrency": 2},
        "second": openai | {"models": [POOLED], "pool": "twins"},
        "main": openai,
    }
    return {
        name: route | {"api_key_env": f"CHAOS_ROUTE_{name}", "read_timeout_s": READ_TIMEOUT_S}
        for name, route in routes.items()
    }


def route_of(call):
    key = call.headers.get("x-api-key") or call.headers.get("authorization", "")
    return key.rpartition("route-key-")[2]


def route_keys(routes):
    return {f"CHAOS_ROUTE_{name}": f"route-key-{name}" for name in routes}
