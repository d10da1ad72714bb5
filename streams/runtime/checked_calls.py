"""Stands between the core and the dispatcher, so that no call names another tenant's id.

Every request becomes a call here, whether it came by a gateway, straight from Kafka, as a ticket's
child or out of the journal. So this is the one place where ids are checked.
"""

from __future__ import annotations

from ...dispatch.call import BatchJournal, Owner
from ...dispatch.dispatcher import Dispatcher
from ...dispatch.ownership import Owners
from ...dispatch.placement import finish
from ...schemas.errors import Refusal
from ...schemas.stored.answer import failed
from ...schemas.stored.discounts import BatchEntry
from ..core.flights.call import FlightCall
from .supervisor import Supervisor


class CheckedCalls:
    """The core's `Dispatcher`. A call is `active` while its ids are looked up."""

    def __init__(
        self,
        *,
        dispatcher: Dispatcher[FlightCall],
        relay: Owner[FlightCall],
        owners: Owners,
        supervisor: Supervisor,
    ) -> None:
        self._dispatcher, self._relay = dispatcher, relay
        self.owners, self._supervisor = owners, supervisor
        self._checking: set[FlightCall] = set()

    def submit(self, call: FlightCall, first: bool = False) -> None:
        if call.plan.references and not call.active:
            call.active = True
            self._checking.add(call)
            self._supervisor.spawn(self._check(call, first))
        elif call not in self._checking:
            self._dispatcher.submit(call, first)

    def abort(self, call: FlightCall) -> None:
        if call in self._checking:
            self._checking.remove(call)
            call.active = call.wanted = False
        else:
            self._dispatcher.abort(call)

    def resume_batch(self, entry: BatchEntry, journal: BatchJournal) -> None:
        self._dispatcher.desk.batches.resume(entry, journal)

    async def _check(self, call: FlightCall, first: bool) -> None:
        if call not in self._checking:
            return  # It was aborted, perhaps because its tenant or route is gone.
        refused = None
        try:
            call.plan = await self.owners.placed(call.plan)
        except Refusal as refusal:
            refused = failed(refusal.fault)
        if call not in self._checking:
            return  # It was aborted.
        self._checking.remove(call)
        if refused:
            finish(self._relay, call, refused)
        else:
            call.active = False
            self._dispatcher.submit(call, first)
