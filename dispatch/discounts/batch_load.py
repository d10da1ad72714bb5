"""The calls in one batch: what is held for them, and giving each its row's answer and cost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic

from ...schemas.bodies.lenient import NOT_JSON, read_json
from ...schemas.dialects import resolve
from ...schemas.dialects.generation import Generation, Reading
from ...schemas.dialects.values import obj
from ...schemas.settings.prices import Usage
from ...schemas.stored.audit import Attempt
from ...schemas.stored.discounts import BatchEntry
from ..attempts import add_to_history
from ..call import BatchJournal, C, Result, Step
from ..money.spending import ASSUMED_OUTPUT_TOKENS, Bill, itemise
from ..provider.generated import usage_in
from .batch_api import BatchApi
from .batch_life import Ending
from .batch_rows import read_row, result_of, write_row
from .surroundings import Surroundings

_ROWS_PER_TURN = 128
# As parts of a route's `batch_min_s`. With its default, cancelling has the ten minutes that it may
# take, and polls are a minute apart.
CANCELLING_PART, POLL_PART = 1 / 6, 1 / 60


@dataclass(slots=True, kw_only=True)
class Handlers(Generic[C]):
    """Whoever gives calls to batches."""

    leave_at: Callable[[C], float]
    on_result: Callable[[C, Attempt, Result], None]
    on_unanswered: Callable[[C, bool], None]  # True if another batch may be tried.


class BatchLoad(Generic[C]):
    def __init__(
        self,
        entry: BatchEntry,
        journal: BatchJournal,
        *,
        around: Surroundings[C],
        handlers: Handlers[C],
        on_ending: Callable[[BatchLoad[C], Ending], None],
    ) -> None:
        self.entry, self.journal = entry, journal
        self.calls: dict[str, C] = {}  # By row, those that wait for it.
        self.unread = set(entry.row_ids)
        self.tokens = 0
        self._around, self._handlers, self._on_ending = around, handlers, on_ending
        self._step = Step(route=entry.route, model=entry.model)
        self._provider = around.providers[entry.route]
        self._held = self._bill()
        self._answered = 0
        # A former owner has read some rows, and has audited what they cost.
        self._was_read = entry.step in ("collecting", "cleaning")
        self.longest_wait_s = self._provider.route.batch_min_s * POLL_PART

    def _bill(self) -> Bill:
        return self._around.bill(self._step, self.entry.tenant)

    @property
    def has_money(self) -> bool:
        """Whether the budgets can bear another row."""
        bill = self._held
        return bill.may_hold_for_long() and not (bill.must_wait() or bill.refusal())

    def add(self, id: str, call: C) -> None:
        plan = call.plan
        self.calls[id] = call
        self.unread.add(id)
        self.tokens += plan.tokens
        tokens_out = 0 if plan.embeds else ASSUMED_OUTPUT_TOKENS
        self._held.hold(Usage(tokens_in=plan.tokens, tokens_out=tokens_out, tier="batch"))

    def close(self) -> None:
        self._held.settle(None)

    # For its `BatchLife`

    def api(self) -> BatchApi:
        # With the route's latest key, for as long as the route leads to the same place.
        latest = self._around.providers.get(self.entry.route)
        if latest and latest.route.identity == self.entry.identity:
            self._provider = latest
        return BatchApi(self._provider)

    def rows(self) -> list[bytes]:
        return [write_row(id, call.plan, self._provider.route) for id, call in self.calls.items()]

    def is_worth_waiting_for(self) -> bool:
        first_leaves_at = min(map(self._handlers.leave_at, self.calls.values()), default=0)
        cancelling_s = self._provider.route.batch_min_s * CANCELLING_PART
        return self._around.clock() + self.longest_wait_s + cancelling_s < first_leaves_at

    async def take(self, line: bytes) -> None:
        row = read_row(line)
        if row is None or row.custom_id not in self.unread or row.response is None:
            return
        id, status, body = row.custom_id, row.response.status_code, bytes(row.response.body)
        if status != 200:
            # An ordinary call gets the provider's own verdict, and costs nothing if it is the same.
            if 400 <= status < 500 and status != 429 and (call := self.calls.pop(id, None)):
                self._handlers.on_unanswered(call, False)
            return
        around, result = self._around, None
        if call := self.calls.get(id):
            result = await result_of(
                body, call, provider=self._provider, memory=around.memory, checkers=around.checkers
            )
        self.unread.discard(id)
        # Its call may have left meanwhile.
        call = self.calls.pop(id) if call and self.calls.get(id) is call else None
        if call and result:
            self._answer(call, result, body)
        elif not self._was_read:
            self.journal.audit_unclaimed(self.entry, self._charge(body), around.clock())
        if self._answered % _ROWS_PER_TURN == 0:
            await asyncio.sleep(0)
            await around.memory.until_uncongested()

    def give_back(self, why: Ending) -> None:
        self.close()
        self._on_ending(self, why)
        self.unread.clear()
        while self.calls:
            self._handlers.on_unanswered(self.calls.pop(next(iter(self.calls))), why != "refused")

    # Money

    def _answer(self, call: C, result: Result, body: bytes) -> None:
        if result.vectors:
            result.answer = result.vectors[0]
        record = self._charge(body, guess=call.plan.tokens)
        record.result, record.waited_s = result.kind, max(0, record.at - call.scheduling.ready_at)
        add_to_history(call, record)
        self._handlers.on_result(call, record, result)

    def _charge(self, body: bytes, guess: int = 0) -> Attempt:
        """Pay for one row. The batch counts as one call, of which each row has its part."""
        entry, usage, bill = self.entry, self._usage_in(body), self._bill()
        if not usage.tokens_in:
            usage = usage._replace(tokens_in=guess, estimated=True)
        record = Attempt(
            id=f"batch-{entry.name}",
            route=entry.route,
            model=entry.model,
            at=entry.began,
            waited_s=0,
            took_s=self._around.clock() - entry.began,
            status=200,
            result="answered",
            provider_request_id=entry.batch_id if entry.batch_id.isprintable() else "",
            inputs=entry.size,
            first=not self._answered,
            tokens_in=usage.tokens_in,
            tokens_out=usage.tokens_out,
            usd=bill.settle(usage),
        )
        itemise(record, usage, bill)
        self._answered += 1
        return record

    def _usage_in(self, body: bytes) -> Usage:
        target, reading = resolve(self.entry.path), Reading()
        with suppress(*NOT_JSON):
            data = obj(read_json(body))
            if isinstance(target.endpoint, Generation):
                target.endpoint.read(reading, data, streamed=False)
            else:
                reading.tokens_in = target.embedding.tokens(data)
        return usage_in(reading)._replace(tier="batch")
