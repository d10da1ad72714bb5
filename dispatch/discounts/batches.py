"""Gathering the calls that wait for the Batch API into batches.

A batch holds one tenant's calls of one partition, so it has one owner and moves with its flights.
"""

from __future__ import annotations

import asyncio
import math
import secrets
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import structlog

from ...schemas.stored.discounts import BatchEntry
from ..call import BatchJournal, C, Call, Step
from .batch_life import BatchLife, Disowned, Ending
from .batch_load import POLL_PART, BatchLoad, Handlers
from .batch_rows import row_id
from .surroundings import Surroundings
from .tactics import Tactics

log = structlog.get_logger()

# A batch's keys must fit in a row of the journal, and its file is built in memory.
_MAX_ROWS, _MAX_BYTES = 10_000, 16 * 2**20
_QUIET_S = 2
_REFUSED_S = 600
_MAX_DOUBLINGS = 4


class _Kind(NamedTuple):
    """What the calls of one batch have in common."""

    journal: BatchJournal
    step: Step
    tenant: str
    path: str


@dataclass(slots=True, eq=False)
class _Gathering(Generic[C]):
    calls: dict[C, None] = field(default_factory=dict[C, None])
    first_at: float = 0
    last_at: float = 0
    not_before: float = 0  # Providers limit how many batches are made in an hour.
    max_tokens: float = math.inf  # Learnt from a full queue.
    setbacks: int = 0
    timer: asyncio.TimerHandle | None = None


class Batches(Generic[C]):
    def __init__(self, around: Surroundings[C], tactics: Tactics, handlers: Handlers[C]) -> None:
        self._around, self._tactics, self._handlers = around, tactics, handlers
        self._loop = asyncio.get_running_loop()
        self._gatherings: dict[_Kind, _Gathering[C]] = {}
        self._loads: dict[BatchJournal, list[BatchLoad[C]]] = {}
        self._uploading = asyncio.Lock()
        self.tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for gathering in self._gatherings.values():
            if gathering.timer:
                gathering.timer.cancel()

    # Calls

    def rejoin(self, call: C) -> bool:
        """Have a call wait for its row, if that is in a batch already."""
        id = row_id(call)
        for load in self._loads.get(call.journal, ()) if call.journal else ():
            if id in load.unread and id not in load.calls:
                load.add(id, call)
                return True
        return False

    def add(self, call: C) -> None:
        kind, now = _kind_of(call), self._around.clock()
        gathering = self._gatherings.setdefault(kind, _Gathering())
        if not gathering.calls:
            gathering.first_at = now
        gathering.calls[call], gathering.last_at = None, now
        if len(gathering.calls) == 1 or (
            len(gathering.calls) == _MAX_ROWS and not gathering.setbacks
        ):
            self._look_in(0, kind)

    def remove(self, call: C) -> bool:
        """False if it was not waiting here. A row that has been sent is still paid for."""
        if call.journal is None:
            return False
        gathering = self._gatherings.get(_kind_of(call))
        if gathering and gathering.calls.pop(call, True) is None:
            return True
        id = row_id(call)
        for load in self._loads.get(call.journal, ()):
            if load.calls.get(id) is call:
                del load.calls[id]
                return True
        return False

    # Gathering

    def _look_in(self, wait_s: float, kind: _Kind) -> None:
        gathering = self._gatherings[kind]
        if gathering.timer:
            gathering.timer.cancel()
        gathering.timer = self._loop.call_later(wait_s + 0.001, self._look, kind)

    def _look(self, kind: _Kind) -> None:
        gathering, now = self._gatherings[kind], self._around.clock()
        route = self._around.settings.routes[kind.step.route]
        if not gathering.calls:
            if any(_kind_of_load(load) == kind for load in self._loads.get(kind.journal, ())):
                return  # What it has learnt is needed when that batch ends.
            if now < gathering.not_before:
                return self._look_in(gathering.not_before - now, kind)
            del self._gatherings[kind]
            return
        gap_s = route.batch_min_s * POLL_PART
        due_at = max(
            gathering.not_before, min(gathering.last_at + _QUIET_S, gathering.first_at + gap_s)
        )
        if now < due_at and (len(gathering.calls) < _MAX_ROWS or gathering.setbacks):
            return self._look_in(due_at - now, kind)
        is_full = self._submit(kind, gathering, route.identity, now)
        gathering.not_before = now if is_full else now + gap_s
        self._look_in(0, kind)

    def _give_up(self, gathering: _Gathering[C]) -> None:
        while gathering.calls:
            gathering.calls.pop(call := next(iter(gathering.calls)))
            self._handlers.on_unanswered(call, False)

    def _submit(self, kind: _Kind, gathering: _Gathering[C], identity: str, now: float) -> bool:
        """Begin a batch with as many calls as fit. Returns whether another may follow at once."""
        entry = BatchEntry(
            v=1,
            name=secrets.token_hex(12),
            route=kind.step.route,
            identity=identity,
            model=kind.step.model,
            tenant=kind.tenant,
            path=kind.path,
            began=now,
            keys=b"",
        )
        load, size = self._new_load(entry, kind.journal), 0
        for call in list(gathering.calls):
            size += len(call.plan.input_json or call.plan.body)
            fits = size <= _MAX_BYTES and load.tokens + call.plan.tokens <= gathering.max_tokens
            if len(load.calls) == _MAX_ROWS or (load.calls and not fits) or not load.has_money:
                break
            if call.wanted and row_id(call) not in load.calls:
                load.add(row_id(call), call)
                del gathering.calls[call]
        if not load.calls:
            if self._around.bill(kind.step, kind.tenant).refusal():
                self._give_up(gathering)  # An ordinary call says so to its callers.
            return False
        entry.keys = bytes.fromhex("".join(load.calls))
        self._start(load, resumed=False)
        return bool(gathering.calls) and not gathering.setbacks and load.has_money

    # Running

    def resume(self, entry: BatchEntry, journal: BatchJournal) -> None:
        settings = self._around.settings
        route = settings.routes.get(entry.route)
        if route and route.identity == entry.identity and entry.tenant in settings.all_tenants:
            return self._start(self._new_load(entry, journal), resumed=True)
        log.warning("a batch's route or tenant is gone", route=entry.route, batch=entry.batch_id)
        journal.erase(entry)

    def _new_load(self, entry: BatchEntry, journal: BatchJournal) -> BatchLoad[C]:
        return BatchLoad(
            entry, journal, around=self._around, handlers=self._handlers, on_ending=self._learn
        )

    def _start(self, load: BatchLoad[C], *, resumed: bool) -> None:
        self._loads.setdefault(load.journal, []).append(load)
        self.tasks.add(task := self._loop.create_task(self._run(load, resumed=resumed)))
        task.add_done_callback(self.tasks.discard)

    async def _run(self, load: BatchLoad[C], *, resumed: bool) -> None:
        life = BatchLife(
            load.entry,
            load,
            journal=load.journal,
            checkpoint=self._around.checkpoint,
            uploading=self._uploading,
            clock=self._around.clock,
        )
        try:
            await life.run(resumed=resumed)
        except Disowned:
            pass
        except Exception:
            # Its calls must not hang. It stays in the journal, for the next owner to clean up.
            log.exception("a batch failed inside Carpool", batch=load.entry.batch_id)
            load.give_back("refused")
        finally:
            load.close()
            self._loads[load.journal].remove(load)
            if not self._loads[load.journal]:
                del self._loads[load.journal]
        if (kind := _kind_of_load(load)) in self._gatherings:
            self._look_in(0, kind)

    def _learn(self, load: BatchLoad[C], why: Ending) -> None:
        kind, now = _kind_of_load(load), self._around.clock()
        gathering = self._gatherings.setdefault(kind, _Gathering())
        if why == "refused" and load.calls:
            self._tactics.set(self._around.quota(kind.step), "batch", "refused", now, _REFUSED_S)
        if why == "queue_full" or (load.calls and len(load.unread) == load.entry.size):
            gathering.setbacks += 1
            wait_s = load.longest_wait_s * 2 ** min(gathering.setbacks - 3, _MAX_DOUBLINGS)
            gathering.not_before = now + wait_s
        else:  # There is room again.
            gathering.setbacks, gathering.not_before = 0, min(gathering.not_before, now)
            gathering.max_tokens *= 1.5
        if why == "queue_full":
            gathering.max_tokens = max(1, load.tokens / 2)


def _kind_of(call: Call) -> _Kind:
    assert call.journal is not None
    return _Kind(call.journal, call.step, call.plan.lane.tenant, call.plan.target.path)


def _kind_of_load(load: BatchLoad[C]) -> _Kind:
    entry = load.entry
    return _Kind(load.journal, Step(entry.route, entry.model), entry.tenant, entry.path)
