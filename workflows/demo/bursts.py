"""The demo's traffic, sent as a provider's SDK would send it, and checked when it comes back."""

from __future__ import annotations

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import count

import aiohttp
import orjson

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects import DIALECTS, resolve
from ...schemas.dialects.embedding import Embedding
from ...schemas.dialects.generation import Generation, Reading
from ...schemas.dialects.values import obj
from ...schemas.settings.routes import Route
from ..simulator import answer_for, vector_for

RETRIES = 2  # As in OpenAI's SDKs.
_LONGEST_RETRY_S = 5


@dataclass(frozen=True)
class Burst:
    """Requests that are all sent at once, one for each text."""

    model: str
    texts: list[str]
    name: str = ""
    title: str = ""
    embeds: bool = False
    temperature: float | None = 0
    economy: bool = False  # Through Carpool, it asks for half price.

    def request(self, route: Route, text: str) -> tuple[str, Json]:
        dialect = DIALECTS[route.dialect]
        if self.embeds:
            return dialect.embed(self.model, [text], None)
        return dialect.prompt(self.model, text, self.temperature)


@dataclass
class Outcome:
    answers: list[tuple[str, str | bytes]] = field(default_factory=list[tuple[str, str | bytes]])
    errors: list[str] = field(default_factory=list[str])
    took_s: float = 0

    def wrong(self, dimensions: int) -> int:
        """How many answers are not what the simulator gives for the caller's own text."""
        return sum(
            answer
            != (answer_for(text) if isinstance(answer, str) else vector_for(text, dimensions))
            for text, answer in self.answers
        )


def bursts_for(
    size: int, model: str | None, embedding_model: str | None, *, temperature: float | None = 0
) -> list[Burst]:
    bursts: list[Burst] = []
    if model:
        distinct = min(size, max(2, size // 50))
        texts = [_question(n % distinct) for n in range(size)]
        title = f"Duplicates: {size:,} chat requests at once, for {distinct:,} different questions"
        bursts.append(
            Burst(name="duplicates", title=title, model=model, texts=texts, temperature=temperature)
        )
    if embedding_model:
        distinct = max(1, size * 4 // 5)
        texts = [_chunk(n % distinct) for n in range(size)]
        title = f"Ingestion: {size:,} embedding requests at once, for {distinct:,} different chunks"
        bursts.append(
            Burst(name="ingestion", title=title, model=embedding_model, texts=texts, embeds=True)
        )
    return bursts


def documents_burst(size: int) -> Burst:
    """No two are equal, so only the simulated provider's discounts can lower the bill."""
    size, each = min(size, 100), 20
    texts = [f"{_chunk(n // each) * 200} {_question(n)}" for n in range(size)]
    title = f"Documents: {size:,} different questions at once, {each} on each, at the economy tier"
    return Burst(name="documents", title=title, model="sim-chat", texts=texts, economy=True)


def _question(number: int) -> str:
    return f"What is {number + 12} times 7? Answer with the number only."


def _chunk(number: int) -> str:
    return f"Section {number + 1} of the handbook explains how to return a damaged order."


def read_answer(url: str, body: bytes) -> tuple[str | bytes, int]:
    """The text or first vector of a provider's answer, and the tokens that it billed."""
    endpoint, data = resolve(url).endpoint, obj(orjson.loads(body))
    if isinstance(endpoint, Embedding):
        vectors, tokens, _ = endpoint.vectors(data)
        return vectors[0], tokens
    assert isinstance(endpoint, Generation)
    reading = Reading()
    endpoint.read(reading, data, streamed=False)
    return reading.texts[0], reading.tokens_in + reading.tokens_out


@dataclass
class Callers:
    """Many independent programs that call one address: a provider's, or Carpool's."""

    http: aiohttp.ClientSession
    route: Route
    key: str = ""
    is_carpool: bool = False

    async def send(self, burst: Burst) -> Outcome:
        outcome, started = Outcome(), time.monotonic()
        async with asyncio.TaskGroup() as group:
            for text in burst.texts:
                group.create_task(self._call(burst, text, outcome))
        outcome.took_s = time.monotonic() - started
        return outcome

    async def _call(self, burst: Burst, text: str, outcome: Outcome) -> None:
        url, body = burst.request(self.route, text)
        try:
            answer, _ = read_answer(url, await self._post(url, burst, body))
            outcome.answers.append((text, answer))
        except (aiohttp.ClientError, OSError) as error:
            outcome.errors.append(str(error) or "No answer came in time")
        except (ValueError, TypeError, LookupError):
            outcome.errors.append("The answer is not in the API's format")

    async def _post(self, url: str, burst: Burst, body: Json) -> bytes:
        target = resolve(url)
        address = target.dialect.address(self.route, target.path, burst.model, stream=False)
        headers = target.dialect.headers(self.route, self.key)
        headers |= {"x-carpool-tier": "economy"} if burst.economy and self.is_carpool else {}
        retries = RETRIES
        while True:
            async with self.http.post(address, json=body, headers=headers) as response:
                content = await response.read()
            if response.status == 200:
                return content
            if response.status != 429 or not retries:
                raise OSError(f"HTTP {response.status} {content.decode(errors='replace')}")
            retries -= 1
            hint = response.headers.get("retry-after", "")
            await asyncio.sleep(min(int(hint), _LONGEST_RETRY_S) if hint.isdecimal() else 1)

    async def keep_sending(self) -> None:
        """An endless mix: hot questions, new ones, chunks, and duplicates that are not shared."""
        async with asyncio.TaskGroup() as group:
            for tick in count():
                hot = [_question(tick // 4 + random.randrange(6)) for _ in range(12)]
                surge = [_question(10**6 + tick)] * random.choice((1, 1, 1, 5, 20, 80))
                chunks = [_chunk(random.randrange(1000 + 20 * tick)) for _ in range(15)]
                bursts = [
                    Burst(model="sim-chat", texts=hot + surge),
                    Burst(model="sim-embed", texts=chunks, embeds=True),
                ]
                if tick % 10 == 0:
                    bursts.append(Burst(model="sim-chat", texts=hot[:1] * 3, temperature=1))
                for burst in bursts:
                    group.create_task(self.send(burst))
                await asyncio.sleep(0.5)
