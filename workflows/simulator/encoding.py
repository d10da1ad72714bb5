"""JSON as a response, and as an event of a stream."""

import orjson
from aiohttp import web

from .call import Json


def json_response(body: object, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), headers=headers, content_type="application/json")


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def named_event(name: str, fields: Json) -> bytes:
    """Its name is also its `type`."""
    return b"event: %b\n%b" % (name.encode(), event({"type": name} | fields))


def events_response(events: list[Json]) -> web.Response:
    """A whole stream at once."""
    return web.Response(body=b"".join(map(event, events)), content_type="text/event-stream")
