"""The demo's pipeline: a topic of documents that keep changing, into a topic of vectors."""

from __future__ import annotations

import asyncio
from contextlib import aclosing, suppress

import orjson

from ...schemas.dialects.embedding import pack
from ...transport.connection import Connection
from ...transport.outbox import Outbox
from ...transport.pipeline_topics import prepare_output
from ...transport.reader import Reader
from ...transport.session import Session
from ...transport.topic_admin import create_topic
from ..simulator import Simulator, vector_for

_SOURCE, _OUTPUT = "docs", "docs.vectors"
PIPELINES = {
    "docs": {
        "from_topic": _SOURCE,
        "to_topic": _OUTPUT,
        "url": "/v1/embeddings",
        "body": {"model": "sim-embed", "input": "{{ payload.text }}"},
        "into": "embedding",
    }
}
_VERSIONS, _DELETE_EVERY = 3, 10
_PATIENCE_S = 60


async def run_pipeline(connection: Connection, provider: Simulator, size: int) -> dict[str, int]:
    """Edit `size` documents and delete some. Returns the figures once the output has caught up."""
    provider.reset()
    keys = [b"doc-%d" % number for number in range(size)]
    changes: list[tuple[bytes, str | None]] = [
        (key, f"Version {version} of {key.decode()}")
        for key in keys
        for version in range(_VERSIONS)
    ]
    changes += [(key, None) for key in keys[::_DELETE_EVERY]]
    wanted = {key: text and vector_for(text, provider.dimensions) for key, text in changes}
    behind = set(wanted)
    async with Session() as session:
        admin = await session.enter_async_context(connection.admin())
        await create_topic(connection, admin, _SOURCE, 1, {})
        outbox, reader = (
            await session.open(Outbox(connection)),
            await session.open(Reader(connection)),
        )
        for key, text in changes:
            outbox.send(_SOURCE, 0, key, orjson.dumps({"text": text}) if text else None)
        await outbox.flush()
        await prepare_output(connection, _OUTPUT, source=_SOURCE)
        runs = await session.enter_async_context(aclosing(reader.follow({(_OUTPUT, 0): 0})))
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                while behind:
                    for record in (await anext(runs))[1]:
                        key, value = record.key or b"", record.value
                        vector = value and pack(orjson.loads(value)["embedding"])
                        (behind.discard if vector == wanted[key] else behind.add)(key)
    stats = provider.stats
    return {
        "changes": len(changes),
        "texts": stats.inputs,
        "calls": stats.calls,
        "wrong": len(behind),
    }
