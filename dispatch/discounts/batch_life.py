"""One batch, from its upload to the deletion of its files. It is never submitted twice.

Each step is in the journal before it is taken, so a partition's next owner goes on from there:

| Step         | The next owner |
|---|---|
| `uploading`  | Deletes the file if there is one, and gathers the calls again |
| `creating`   | Looks for the batch. There is none if it is unlisted once its file is gone |
| `running`    | Polls it |
| `collecting` | Reads its results again, for the calls that have no stored answer |
| `cleaning`   | Deletes its files |
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal, Protocol, TypeVar

import structlog

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.values import text_of
from ...schemas.settings.fields import DAY_S
from ...schemas.stored.discounts import BatchEntry, BatchStep
from ..call import BatchJournal
from .batch_api import BatchApi, Refused, Unsure, is_queue_full

log = structlog.get_logger()
T = TypeVar("T")

# Why a batch has left rows unanswered. `unrun`: another batch may do better. `queue_full`: a
# smaller or later one may. `refused`: the provider takes no such batch.
Ending = Literal["unrun", "queue_full", "refused"]

_ENDED = ("completed", "failed", "expired", "cancelled")
_FIRST_WAIT_S = 0.5
# For a batch that was just made to show in the list.
_SETTLE_S = 2
# A provider has long since expired it, so nothing more can be learnt.
_GIVE_UP_S = 7 * DAY_S


class Disowned(Exception):
    """Another worker has the partition, and goes on from the journal."""


class Load(Protocol):
    """The calls that a batch is for."""

    longest_wait_s: float  # Between two polls.

    def api(self) -> BatchApi: ...

    def rows(self) -> list[bytes]: ...

    def is_worth_waiting_for(self) -> bool:
        """Whether any call still waits, and none will soon have to leave."""
        ...

    async def take(self, line: bytes) -> None: ...

    def give_back(self, why: Ending) -> None:
        """Those that are still unanswered."""


class BatchLife:
    def __init__(
        self,
        entry: BatchEntry,
        load: Load,
        *,
        journal: BatchJournal,
        checkpoint: Callable[[], Awaitable[bool]],
        uploading: asyncio.Lock,
        clock: Callable[[], float],
    ) -> None:
        """`uploading` is held while a file is in memory."""
        self._entry, self._load, self._journal = entry, load, journal
        self._checkpoint, self._uploading, self._clock = checkpoint, uploading, clock
        self._ending: Ending = "unrun"
        self._wait_s = _FIRST_WAIT_S

    async def run(self, *, resumed: bool) -> None:
        """Raises Disowned."""
        entry = self._entry
        try:
            # Results must not be read before every resumed call is back to take its own.
            while not self._journal.ready:
                await self._pause(_FIRST_WAIT_S)
            await (self._find_again() if resumed else self._submit())
            state = await self._follow() if entry.batch_id else {}
            files = [text_of(state.get(name)) for name in ("output_file_id", "error_file_id")]
            if entry.batch_id and entry.step != "cleaning":
                await self._save("collecting")
                for file_id in filter(None, files):
                    await self._collect(file_id)
            # The same checkpoint makes the answers durable, so their file may then go.
            await self._save("cleaning")
            self._load.give_back(self._ending)
            for file_id in filter(None, (entry.file_id, *files)):
                await self._patiently(lambda api, id=file_id: api.delete(id))
        except Refused as refused:
            log.warning("a batch is given up", route=entry.route, batch=entry.batch_id, why=refused)
            self._load.give_back("refused")
        self._journal.erase(entry)

    # Submitting

    async def _submit(self) -> None:
        entry = self._entry
        await self._save("uploading")
        try:
            async with self._uploading:
                if not (rows := self._load.rows()):
                    return  # Every call has left meanwhile.
                entry.file_id = await self._load.api().upload(entry, rows)
                del rows
            await self._save("creating")
            entry.batch_id = await self._load.api().create(entry)
        except Refused as refused:
            self._note_failure(refused.error, why=str(refused))
        except Unsure:
            await self._find_again()
        else:
            await self._save("running")

    async def _find_again(self) -> None:
        entry = self._entry
        if entry.step == "uploading":
            with suppress(Refused, Unsure):  # It expires anyway.
                entry.file_id = await self._load.api().find_file(entry)
        if entry.step != "creating":
            return
        # The request to create it may still be on its way. Once its file is gone, that must fail.
        for look in range(3):
            if look == 2:
                await self._patiently(lambda api: api.delete(entry.file_id))
            await self._pause(look and _SETTLE_S)
            entry.batch_id = await self._patiently(lambda api: api.find_batch(entry))
            if entry.batch_id:
                return await self._save("running")

    def _note_failure(self, error: object, *, why: str) -> None:
        self._ending = "queue_full" if is_queue_full(error) else "refused"
        if self._ending == "refused":
            entry = self._entry
            log.warning("a batch was refused", route=entry.route, model=entry.model, why=why)

    # Following

    async def _follow(self) -> Json:
        """Its state once it has ended. Rows that have run can be read only then."""
        batch_id, cancelled = self._entry.batch_id, False
        while True:
            state = await self._patiently(lambda api: api.state(batch_id))
            await self._pause(0)  # If its calls have left for another owner, they still wait.
            status = state.get("status")
            if status == "failed":
                self._note_failure(state.get("errors"), why=f"{batch_id} failed")
            if status in _ENDED:
                return state
            if not (cancelled or status == "cancelling" or self._load.is_worth_waiting_for()):
                with suppress(Refused, Unsure):  # It may just have ended. If not, try again.
                    await self._load.api().cancel(batch_id)
                    cancelled, self._wait_s = True, _FIRST_WAIT_S
            await self._back_off()

    async def _collect(self, file_id: str) -> None:
        async def read(api: BatchApi) -> None:
            async for line in api.lines(file_id):
                if not self._journal.owned:
                    raise Disowned
                await self._load.take(line)

        await self._patiently(read)

    # Waiting

    async def _save(self, step: BatchStep) -> None:
        """Return once the journal has it, and the group has confirmed that we are the owner."""
        self._entry.step = step
        while True:
            await self._pause(0)
            self._journal.write(self._entry, self._clock())
            if await self._checkpoint() and self._journal.owned:
                return
            await self._pause(_FIRST_WAIT_S)

    async def _patiently(self, ask: Callable[[BatchApi], Awaitable[T]]) -> T:
        """For what is safe to repeat. The calls leave by themselves if it takes too long."""
        while True:
            await self._pause(0)
            try:
                return await ask(self._load.api())
            except Unsure:
                await self._back_off()
            except Refused as refused:
                # A key that is being replaced must not lose what has been paid for.
                if refused.status not in (401, 403) or self._entry.step == "cleaning":
                    raise
                await self._back_off()

    async def _back_off(self) -> None:
        if self._clock() > self._entry.began + _GIVE_UP_S:
            raise Refused(408, {})
        await self._pause(min(self._wait_s, self._load.longest_wait_s))
        self._wait_s = min(1.3 * self._wait_s, self._load.longest_wait_s)

    async def _pause(self, wait_s: float) -> None:
        await asyncio.sleep(wait_s)
        if not self._journal.owned:
            raise Disowned
