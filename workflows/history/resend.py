"""`carpool replay --send`: asking again, and saying which answers changed."""

from __future__ import annotations

import asyncio
import math
import re
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from ...dispatch.money.accounts import Accounts
from ...schemas.dialects.base import Embedding, Generation, obj, unpack
from ...schemas.errors import Refusal
from ...schemas.planning import embeddings
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.models import Settings
from ...schemas.stored.answer import Answer
from ...schemas.stored.control import Cluster
from ...transport.connection import Connection
from ..text import printable
from .archive import Archive, Entry, bare
from .sender import Sender
from .terminal import counted, dollars, note, print_json
from .told import gap_in, read, report_gaps

# Enough to fill a batch of inputs, but only a few dozen generations.
_ROOM = 2048
_GENERATION = 64
# Providers' vectors differ in their last digits from one call to the next.
_SAME_COSINE = 0.9999
_SHOWN_CHARS = 300
_MEDIA = re.compile(rb'"(?:b64_json|data|result)": ?"([A-Za-z0-9+/=]{16,})"')


class Job(NamedTuple):
    """A flight to fly again, as the first of its requests saw it."""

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


class Resend:
    def __init__(self, archive: Archive, settings: Settings) -> None:
        self._archive, self._settings = archive, settings
        self._planner = Planner(settings.policy())
        self._gaps, self._verdicts = Counter[str](), Counter[str]()
        self._acting = 0

    def _jobs(self) -> Iterator[Job]:
        archive = self._archive
        self._gaps.clear()
        self._acting = 0
        for entry, requests in archive.flights():
            answer, prompt = archive.answer(entry), archive.prompt(entry)
            if answer is None or prompt is None:
                gap = "the prompt is no longer kept" if answer else gap_in(archive, entry)
                self._gaps[gap] += requests
                continue
            try:
                plan = bare(self._planner, self._planner.plan(*prompt))
            except Refusal as refusal:
                self._gaps[f"today's settings refuse it ({refusal})"] += requests
                continue
            if plan.changes_state:
                self._acting += requests
            else:
                yield Job(entry=entry, answer=answer, plan=plan, requests=requests)

    def quote(self) -> bool:
        """State the cost. False if there is nothing to send."""
        price_of = Accounts(self._settings, Cluster(), "").price
        generations = inputs = tokens = unpriced = 0
        usd = 0.0
        for _, answer, plan, _ in self._jobs():
            generations, inputs = generations + (not plan.inputs), inputs + plan.inputs
            tokens += answer.tokens_in + answer.tokens_out
            price = price_of(plan.lane.model)
            unpriced += price is None
            usd += price.of(answer.tokens_in, answer.tokens_out) if price else 0
        if self._acting:
            note(f"Leaving out {counted(self._acting, 'request')} that changed a provider's state.")
        if not generations and not inputs:
            note("There is nothing to send.")
            return False
        cost = f"about {dollars(usd)}"
        if unpriced:
            cost = f"more than {dollars(usd)}" if usd else "an unknown amount"
            cost += ", since [prices] does not list every model"
        what = f"{counted(generations, 'prompt')} and {counted(inputs, 'embedding input')}"
        note(f"This sends {what}, which took {counted(tokens, 'token')}. It will cost {cost}.")
        return True

    async def send(self, connection: Connection, as_json: bool) -> None:
        sender, load, freed = Sender(self._settings, connection), 0, asyncio.Event()

        async def fly(job: Job, weight: int) -> None:
            nonlocal load
            answers = await asyncio.gather(*map(sender.send, self._split(job.plan)))
            self._report(_compare(job, answers), as_json)
            load -= weight
            freed.set()

        async with sender.running(), asyncio.TaskGroup() as group:
            for job in self._jobs():
                while load >= _ROOM:
                    freed.clear()
                    await freed.wait()
                load += (weight := job.plan.inputs or _GENERATION)
                group.create_task(fly(job, weight))
        spent, verdicts = sender.spent, self._verdicts
        cost = f", {dollars(spent.usd)}" if spent.usd else ""
        note(
            f"{verdicts['same']:,} the same, {verdicts['changed']:,} changed, "
            f"{verdicts['failed']:,} failed. It took {counted(spent.calls, 'call')}, "
            f"{counted(spent.tokens_in + spent.tokens_out, 'token')}{cost}."
        )

    def finish(self) -> bool:
        """False if anything could not be compared."""
        return report_gaps(self._archive, self._gaps) and not self._verdicts["failed"]

    def _split(self, plan: Plan) -> list[Plan]:
        return embeddings.input_plans(self._planner, plan) if plan.inputs > 1 else [plan]

    def _report(self, found: Comparison, as_json: bool) -> None:
        self._verdicts[found.verdict] += 1
        if as_json:
            print_json([found])
        elif found.verdict != "same":
            others = f" and {found.requests - 1:,} more" if found.requests > 1 else ""
            print(printable(f"{found.verdict}: {found.id} from {found.caller}{others}"))
            if found.similarity is not None:
                print(f"  cosine similarity {found.similarity:.4f}")
            else:
                # Start just before the first difference, which may be far into a long answer.
                pairs = enumerate(zip(found.before, found.after, strict=False))
                ends = min(len(found.before), len(found.after))
                start = max(0, next((n for n, (a, b) in pairs if a != b), ends) - 60)
                for sign, text in (("-", found.before), ("+", found.after)):
                    print(printable(f"  {sign} {'...' * bool(start)}{text[start:][:_SHOWN_CHARS]}"))


def _compare(job: Job, answers: list[Answer]) -> Comparison:
    record, outcome, old = job.entry.record, job.entry.outcome, job.answer
    found = Comparison(
        v=1,
        tenant=record.tenant,
        caller=outcome.caller,
        id=outcome.id,
        fingerprint=record.fingerprint,
        requests=job.requests,
        verdict="same",
    )
    endpoint, new = job.plan.target.endpoint, next((a for a in answers if a.error), answers[0])
    if isinstance(endpoint, Embedding) and not old.error and not new.error:
        pairs = zip(_vectors(endpoint, old), answers, strict=True)
        found.similarity = min(_cosine(before, after.body) for before, after in pairs)
        found.verdict = "same" if found.similarity >= _SAME_COSINE else "changed"
        return found
    found.before, found.after = _gist(job.plan, old), _gist(job.plan, new)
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
        return "(vectors)"
    reading = read(plan.target.endpoint, answer)
    said = [text for _, text in sorted(reading.texts.items()) if text]
    said += [f"{name}({arguments})" for name, arguments in reading.calls.values()]
    said += [f"(media {sha256(run).hexdigest()[:12]})" for run in _MEDIA.findall(answer.body)]
    return "\n".join(said)


def _vectors(endpoint: Embedding, answer: Answer) -> list[bytes]:
    if answer.form == "vector":
        return [answer.body]
    data = obj(msgspec.json.decode(answer.body))
    # A provider answers Carpool with a list, but Gemini's caller may have asked for just one.
    return endpoint.vectors({"embeddings": [data.get("embedding")]} | data)[0]


def _cosine(one: bytes, other: bytes) -> float:
    if one == other or len(one) != len(other):
        return float(one == other)
    a, b = unpack(one), unpack(other)
    lengths = math.hypot(*a) * math.hypot(*b)
    return sum(x * y for x, y in zip(a, b, strict=True)) / lengths if lengths else 0
