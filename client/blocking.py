"""The Python client, for code without an event loop."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Generator
from concurrent.futures import Future
from threading import Thread
from typing import Any, Self, TypeVar, Unpack

from ..schemas.events.public import Reply
from .api import AsyncClient, Body, RequestOptions

T = TypeVar("T")


class Client:
    """`AsyncClient` on a thread of its own. Use it in `with`; threads may share it."""

    def __init__(self, bootstrap_servers: str | None = None, **options: Any) -> None:
        self._client = AsyncClient(bootstrap_servers, **options)
        self._open = False

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="carpool", daemon=True)
        self._thread.start()
        self._open = True
        try:
            self._run(self._client.__aenter__()).result()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._run(self._client.__aexit__()).result()
        finally:
            self._stop()

    def _stop(self) -> None:
        self._open = False
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Awaitable[T]) -> Future[T]:
        async def run() -> T:
            return await work

        if not self._open:
            if inspect.iscoroutine(work):
                work.close()  # Or Python warns that it was never awaited.
            raise RuntimeError("The client is not open. Use it in `with`.")
        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def start(self, url: str, body: Body, **options: Unpack[RequestOptions]) -> Future[Reply]:
        """Send a request without waiting, so that many can be in flight."""
        return self._run(self._client.request(url, body, **options))

    def request(self, url: str, body: Body = None, **options: Unpack[RequestOptions]) -> Reply:
        return self.start(url, body, **options).result()

    def chat(self, body: Body, **options: Unpack[RequestOptions]) -> Reply:
        return self._run(self._client.chat(body, **options)).result()

    def embed(
        self,
        model: str,
        texts: list[str],
        dimensions: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[list[float]]:
        return self._run(self._client.embed(model, texts, dimensions, **options)).result()

    def stream(
        self, url: str, body: Body, **options: Unpack[RequestOptions]
    ) -> Generator[dict[str, Any]]:
        events = self._client.stream(url, body, **options)
        try:
            while (event := self._run(anext(events, None)).result()) is not None:
                yield event
        finally:
            if self._open:
                self._run(events.aclose()).result()

    def submit(self, url: str, body: Body, **options: Unpack[RequestOptions]) -> str:
        return self._run(self._client.submit(url, body, **options)).result()

    def poll(self, job: str) -> Reply | None:
        return self._run(self._client.poll(job)).result()

    def cancel(self, job: str) -> bool:
        return self._run(self._client.cancel(job)).result()
