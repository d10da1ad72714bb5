"""Planning a request as a worker does, with no Kafka."""

import asyncio
import json

from carpool.dispatch.ownership import Owners
from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.schemas.settings.models import Settings
from tests.rigs.cluster import CHAT

EMBED = "/v1/embeddings"
RESPONSES = "/v1/responses"
IMAGES = "/v1/images/generations"
GENERATE = "/v1beta/models/gemini-x:generateContent"
EMBED_CONTENT = "/v1beta/models/gemini-e:embedContent"


class Records(dict):
    """The owners of ids, in memory."""

    known = dict.get

    async def find(self, keys):
        return {key: self[key] for key in keys if key in self}

    async def write(self, records):
        self.update(records)


def usual_settings(route=(), **settings):
    """Two tenants and a route of each dialect. `route` adds to OpenAI's."""
    routes = {
        "main": {"base_url": "https://provider.example/v1", **dict(route)},
        "google": {"kind": "gemini", "base_url": "https://google.example"},
        "claude": {
            "kind": "anthropic",
            "base_url": "https://claude.example",
            "models": ["claude*"],
        },
    }
    tenants = {"default": {}, "other": {}}
    return Settings(**{"routes": routes, "tenants": tenants} | settings)


def planner(route=(), **settings):
    return Planner(usual_settings(route, **settings).policy())


USUAL = planner()


def plan(body, url=CHAT, by=USUAL, **options):
    """The plan that the planner `by` makes. A body that is text is taken as JSON already."""
    raw = body if isinstance(body, str) else json.dumps(body)
    return by.plan(wire.write_options({"url": url} | options), raw.encode())


def checked(body, url, settings=None, **options):
    """The plan as it goes to the dispatcher, where no tenant has made any id yet."""
    settings = settings or usual_settings()
    planned = plan(body, url, by=Planner(settings.policy()), **options)
    return asyncio.run(Owners(settings, Records(), clock=lambda: 0).placed(planned))


def gemini(text, **fields):
    """A Gemini body with one prompt."""
    return {"contents": [{"parts": [{"text": text}]}]} | fields


def with_schema(*names):
    """A `response_format` for an object with these string properties, in this order."""
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    return {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}
