"""The same request, sent with the official SDK to a provider and through Carpool."""

import re
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import openai
from openai import AsyncStream

from tests.rigs.cluster import Cluster


class Seen(NamedTuple):
    """What a caller can tell of one request."""

    status: int
    content: list  # The answer or the events, and then the error if the SDK raised one.
    request_id: str | None


class Sides(NamedTuple):
    """Each is a client with `ask`."""

    direct: object
    through: object


@asynccontextmanager
async def python_sdk(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as sdk:
        yield SimpleNamespace(ask=partial(ask, sdk))


@asynccontextmanager
async def both_sides(kafka, upstream, folder, *, client=python_sdk, **settings):
    async with (
        Cluster(kafka, upstream, folder, **settings) as cluster,
        client(upstream) as direct,
        client(cluster.url) as through,
    ):
        yield Sides(direct=direct, through=through)


def request_id_in(headers):
    """The provider's, which Carpool passes on beside its own."""
    if "x-carpool-fingerprint" in headers:
        return headers.get("x-carpool-provider-request-id")
    return headers.get("x-request-id")


async def ask(sdk, url, body, *, stream=False):
    content = []
    try:
        if stream:
            events = await sdk.post(
                url, body=body, cast_to=object, stream=True, stream_cls=AsyncStream[object]
            )
            response = events.response
            async for event in events:
                content.append(event)
        else:
            options = {"headers": {"X-Stainless-Raw-Response": "true"}}
            response = (
                await sdk.post(url, body=body, cast_to=object, options=options)
            ).http_response
            content.append(response.json())
    except openai.APIStatusError as error:
        response = error.response
        content.append({"raised": error.body})
    except openai.APIConnectionError:
        raise
    except openai.APIError as error:  # In a stream.
        content.append({"raised": error.body})
    return Seen(response.status_code, content, request_id_in(response.headers))


class Bill(Counter):
    """The provider's 2xx answers, by side and by the name that is in the request."""

    def add(self, call):
        side = "through" if "via" in call.headers else "direct"
        names = {each.decode() for each in re.findall(rb"case-\d+-end", call.raw)}
        self.update((side, name) for name in names)
        return max(self[side, name] for name in names)
