"""Asking again, and finding which answers changed."""

from __future__ import annotations

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from ...schemas.dialects.embedding import unpack
from ...schemas.dialects.generation import Generation
from ...schemas.errors import Refusal
from ...schemas.planning import embeddings
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.models import Settings
from ...schemas.stored.answer import Answer
from ...schemas.stored.tally import Tally
from ...transport.connection import Connection
from ..pricing import Pricing
from .archive import Archive, Entry, without_ticket
from .responses import read_generation
from .sender import Sender

# Enough to fill a batch of inputs, but only a few dozen generations.
_MAX_LOAD = 2048
_GENERATION_LOAD = 64
# Providers' vectors differ in their last digits from one call to the next.
_SAME_COSINE = 0.9999
_MEDIA = re.compile(rb'"(?:b64_json|data|result)": ?"([A-Za-z0-9+/=]{16,})"')


class _Flight(NamedTuple):
    """A flight to send again, as the first of its requests saw it."""

    entry: Entry
    answer: Answer
    plan: Plan
    requests: int


class Comparison(msgspec.Struct, omit_defaults=True):
    v: int
    tenant: str
    caller: str
    id: str
    fingerprint: str
    requests: int  # That were given the recorded answer.
    verdict: Literal["same", "changed", "failed"]
    before: str = ""
    after: str = ""
    similarity: float | None = None  # The lowest, among its vectors.


@dataclass
class Quote:
    """What a resend would send, and what those requests cost the first time."""

    generations: int = 0
    inputs: int = 0
    tokens: int = 0
    usd: float = 0
    all_priced: bool = True
    changing_state: int = 0  # Requests that are left out, since they would act again.
    gaps: Counter[str] = field(default_factory=Counter[str])  # Other requests left out, by reason.


class Resent(NamedTuple):
    verdicts: Counter[str]
    spent: Tally


class Resend:
    """Sends each flight of an archive once more, under today's settings."""

    def __init__(self, archive: Archive, settings: Settings) -> None:
        self._archive, self._settings = archive, settings
        self._planner = Planner(settings.policy())

    def _flights(self, quote: Quote) -> Iterator[_Flight]:
        """Those that can be sent. The others are counted in `quote`."""
        archive, planner = self._archive, self._planner
        for entry, requests in archive.flights():
            answer, prompt = archive.answer(entry), archive.prompt(entry)
            if answer is None or prompt is None:
                gap = "the prompt is no longer kept" if answer else archive.why_no_answer(entry)
                quote.gaps[gap] += requests
                continue
            try:
                plan = without_ticket(planner, planner.plan(prompt.options, prompt.body))
            except Refusal as refusal:
                quote.gaps[f"today's settings refuse it ({refusal})"] += requests
                continue
            if plan.changes_state or plan.passes_through:
                quote.changing_state += requests
            else:
                yield _Flight(entry=entry, answer=answer, plan=plan, requests=requests)

    def quote(self) -> Quote:
        """It sends nothing."""
        quote, pricing = Quote(), Pricing(self._settings)
        for _, answer, plan, _ in self._flights(quote):
            if plan.embeds:
                quote.inputs += plan.inputs or 1
            else:
                quote.generations += 1
            quote.tokens += answer.tokens_in + answer.tokens_out
            price = pricing.of(plan)
            if price is None:
                quote.all_priced = False
            else:
                quote.usd += price.of(answer.tokens_in, answer.tokens_out)
        return quote

    async def send(
        self, connection: Connection, *, on_comparison: Callable[[Comparison], None]
    ) -> Resent:
        """Call the providers, which costs money. Comparisons come in the order of the answers."""
        sender, verdicts = Sender(self._settings, connection), Counter[str]()
        load, freed = 0, asyncio.Event()

        async def send_one(flight: _Flight, weight: int) -> None:
            nonlocal load
            answers = await asyncio.gather(*map(sender.send, self._split(flight.plan)))
            comparison = _compare(flight, answers)
            verdicts[comparison.verdict] += 1
            on_comparison(comparison)
            load -= weight
            freed.set()

        async with sender.running(), asyncio.TaskGroup() as group:
            for flight in self._flights(Quote()):
                while load >= _MAX_LOAD:
                    freed.clear()
                    await freed.wait()
                weight = flight.plan.inputs or _GENERATION_LOAD
                load += weight
                group.create_task(send_one(flight, weight))
        return Resent(verdicts=verdicts, spent=sender.spent)

    def _split(self, plan: Plan) -> list[Plan]:
        return embeddings.input_plans(self._planner, plan) if plan.inputs > 1 else [plan]


def _compare(flight: _Flight, answers: list[Answer]) -> Comparison:
    record, outcome, old = flight.entry.record, flight.entry.outcome, flight.answer
    found = Comparison(
        v=1,
        tenant=record.tenant,
        caller=outcome.caller,
        id=outcome.id,
        fingerprint=record.fingerprint,
        requests=flight.requests,
        verdict="same",
    )
    new = next((each for each in answers if each.error), answers[0])
    if flight.plan.embeds and not old.error and not new.error:
        with suppress(ValueError):  # Answers whose vectors cannot be read are compared as bytes.
            after = [vector for each in answers for vector in _vectors(flight.plan, each)]
            pairs = zip(_vectors(flight.plan, old), after, strict=True)
            found.similarity = min(_cosine(*pair) for pair in pairs)
            found.verdict = "same" if found.similarity >= _SAME_COSINE else "changed"
            return found
    found.before, found.after = _gist(flight.plan, old), _gist(flight.plan, new)
    if new.error and not (old.error and old.http_status == new.http_status):
        found.verdict = "failed"
    elif found.before != found.after:
        found.verdict = "changed"
    return found


def _gist(plan: Plan, answer: Answer) -> str:
    """What an answer says, without the ids, times and counts that differ on every call."""
    if answer.error:
        return f"{answer.error.code}: {answer.error.message}"
    if not isinstance(plan.target.endpoint, Generation):
        return f"(vectors {answer.digest[:12]})"
    reading = read_generation(plan.target.endpoint, answer)
    said = [text for _, text in sorted(reading.texts.items()) if text]
    said += [f"{name}({arguments})" for name, arguments in reading.calls.values()]
    said += [f"(media {sha256(run).hexdigest()[:12]})" for run in _MEDIA.findall(answer.body)]
    return "\n".join(said)


def _vectors(plan: Plan, answer: Answer) -> list[bytes]:
    """Raises ValueError if they cannot be read."""
    if answer.form == "vector":
        return [answer.body]
    return [each.packed for each in embeddings.vectors_in(plan, answer.body)]


def _cosine(one: bytes, other: bytes) -> float:
    if one == other or len(one) != len(other):
        return float(one == other)
    a, b = unpack(one), unpack(other)
    lengths = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=True)) / lengths if lengths else 0
