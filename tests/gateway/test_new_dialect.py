"""A dialect needs its own module and its line in the table, and nothing else."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Upstream
from pydantic import ValidationError

from carpool.dispatch.provider.signals import classify
from carpool.schemas.dialects import DIALECTS, resolve
from carpool.schemas.dialects.base import Dialect, RouteKind, Service
from carpool.schemas.dialects.generation import Contract, Generation, Traits
from carpool.schemas.dialects.refusals import RefusalReader
from carpool.schemas.dialects.table import dialect_of_kind
from carpool.schemas.settings.routes import Route
from carpool.workflows.running.upstreams import routes_from_keys


class Say(Generation):
    path = "/tiny/say"

    def traits(self, body):
        return Traits()

    def trim_prompts(self, body):
        body["text"] = body["text"].strip()

    def contract(self, body):
        return Contract()

    def read(self, reading, data, streamed):
        reading.texts[0] = data["said"]
        reading.ended = True


class TinyRefusals(RefusalReader):
    def quota_is_spent(self, error):
        return error.get("purse") == "empty"


class Tiny(Dialect):
    name = "tiny"
    kinds = (RouteKind(name="tiny"),)
    endpoints = (Say(),)
    refusals = TinyRefusals()
    service = Service(
        host="tiny.example", base_url="https://tiny.example", key_variables=("TINY_KEY",)
    )
    key_headers = ("tiny-key",)

    def error(self, fault):
        return {"oops": fault.code}

    def model(self, name, entry):
        return {"called": name}

    def listing(self, models):
        return {"tiny_models": list(models)}

    def address(self, route, path, model, stream):
        return route.base_url + path

    def credentials(self, route, key):
        return {"tiny-key": key}

    def catalogue_address(self, route, page):
        return f"{route.base_url}/tiny/models"

    def catalogue_page(self, data):
        return {}, ""

    def prompt(self, model, text, temperature):
        return Say.path, {"model": model, "text": text}


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setitem(DIALECTS, Tiny.name, Tiny())
    monkeypatch.setenv("TINY_KEY", "the-routes-key")
    yield
    resolve.cache_clear()


@pytest.fixture
async def upstream():
    """A provider that speaks the dialect: its URL, and the key of each call that it has had."""
    keys = []

    async def say(request):
        keys.append(request.headers["tiny-key"])
        return web.json_response({"said": (await request.json())["text"].upper()})

    app = web.Application()
    app.router.add_post(Say.path, say)
    async with Upstream(app) as server:
        yield f"http://{server.host}:{server.port}", keys


async def test_a_new_dialect_is_routed_planned_shared_and_sent(
    tiny, upstream, carpool, monkeypatch
):
    url, keys_seen = upstream
    monkeypatch.setenv("CALLERS_KEY", "the-callers-key")
    route = {"kind": "tiny", "base_url": url, "api_key_env": "TINY_KEY", "models": ["small"]}
    cluster = await carpool(routes={"t": route}, tenants={"acme": {"api_key_env": "CALLERS_KEY"}})
    key = {"tiny-key": "the-callers-key"}

    first = await cluster.post(Say.path, {"model": "small", "text": "hi"}, key)
    again = await cluster.post(Say.path, {"model": "small", "text": "hi "}, key)
    assert first.json == again.json == {"said": "HI"}
    assert again.headers["x-carpool-served"] == "cached"
    assert keys_seen == ["the-routes-key"]

    assert (await cluster.post("/model", {"model": "small", "prompt": "yo"}, key)).body == b"YO"
    assert (await cluster.get("/v1/models", key)).json == {"tiny_models": ["small"]}
    assert (await cluster.get(Say.path, key)).json == {"oops": "method_not_allowed"}
    assert (await cluster.post(Say.path, {})).json == {"oops": "unauthorized"}


def test_a_new_dialect_brings_its_refusals_and_its_key(tiny):
    assert classify(429, headers={}, error={"purse": "empty"}, now=0) == ("exhausted", None)
    route = Route(**routes_from_keys()["tiny"])
    assert (route.dialect, route.api_key_env) == ("tiny", "TINY_KEY")
    with pytest.raises(ValidationError, match="must not hold a credential: tiny-key"):
        Route(base_url="https://tiny.example", forward_headers=["Tiny-Key"])


def test_an_unknown_kind_of_route_is_refused():
    with pytest.raises(
        ValidationError, match="Input should be 'openai', 'azure', 'gemini' or 'anth"
    ):
        Route(kind="tiny", base_url="https://tiny.example")
    with pytest.raises(LookupError):
        dialect_of_kind("tiny")
