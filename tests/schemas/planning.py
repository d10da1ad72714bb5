"""Planning a request as a worker does, with no Kafka."""

import json

from carpool.schemas.events import wire
from carpool.schemas.planning.planner import Planner
from carpool.schemas.settings.models import Settings
from tests.rigs.cluster import CHAT

EMBED = "/v1/embeddings"
RESPONSES = "/v1/responses"
IMAGES = "/v1/images/generations"
GENERATE = "/v1beta/models/gemini-x:generateContent"
EMBED_CONTENT = "/v1beta/models/gemini-e:embedContent"


def planner(route=(), **settings):
    """A planner with two tenants and a route of each dialect. `route` adds to OpenAI's."""
    routes = {
        "main": {"base_url": "https://provider.example/v1", **dict(route)},
        "google": {"kind": "gemini", "base_url": "https://google.example"},
    }
    tenants = {"default": {}, "other": {}}
    return Planner(Settings(**{"routes": routes, "tenants": tenants} | settings).policy())


USUAL = planner()


def plan(body, url=CHAT, by=USUAL, **options):
    """The plan that the planner `by` makes. A body that is text is taken as JSON already."""
    raw = body if isinstance(body, str) else json.dumps(body)
    return by.plan(wire.write_options({"url": url} | options), raw.encode())


def gemini(text, **fields):
    """A Gemini body with one prompt."""
    return {"contents": [{"parts": [{"text": text}]}]} | fields


def with_schema(*names):
    """A `response_format` for an object with these string properties, in this order."""
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    return {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}
