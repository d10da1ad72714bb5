"""Jobs: keyed tickets that are polled and cancelled by their names."""

from __future__ import annotations

from ....schemas.errors import Fault, fault
from ....schemas.events import wire
from ....schemas.settings.fields import DAY_S
from ....schemas.stored.answer import failed
from ..state.lanes import TicketLane, Unready
from ..state.partition_state import PartitionState
from .flight import Waiter
from .responder import CANCELLED, Responder
from .table import Flights

_NO_SUCH_JOB = fault("not_found", "There is no such job")


class Jobs:
    def __init__(self, state: PartitionState, flights: Flights, responder: Responder) -> None:
        self._state, self._context = state, state.context
        self._flights, self._responder = flights, responder

    def answer_command(self, asker: Waiter, now: float) -> None:
        """Answer a poll of a job, or cancel the job and then answer."""
        key, tenant = asker.resolved.ticket, asker.resolved.tenant
        cancel, flight = asker.resolved.options.kind == "cancel", self._flights.by_key.get(key)
        if flight and cancel:
            self._flights.stop(flight, CANCELLED, now)
        stored = self._context.store.find_answer(key, kept=True)
        if stored and now < stored.answer.until and key not in self._flights.by_key:
            self._responder.hit(stored, None, asker, now)
        elif not flight and not self._may_be_parked(tenant):
            self._responder.refuse(None, asker, _NO_SUCH_JOB, now)
        elif cancel:
            self._keep_outcome(key, tenant, CANCELLED, now)
            self._responder.refuse(None, asker, CANCELLED, now)
        else:
            reply = wire.WireReply(v=1, id="", caller="", status="pending", http_status=202)
            reply.fingerprint = flight.plan.fingerprint if flight else None
            encoded = wire.encode_unaddressed(reply)
            self._state.publisher.reply(tenant, asker.caller, asker.id, encoded)
            self._state.audit.pending(tenant, asker.outcome("pending"), now)

    def _may_be_parked(self, tenant: str) -> bool:
        """Parked requests are known only by their offsets, so any of them may be the job."""
        return any(
            isinstance(lane, Unready) or (isinstance(lane, TicketLane) and lane.tenant == tenant)
            for lane in self._state.backlog.lanes
        )

    def fail_unless_known(self, key: str, tenant: str, why: Fault, now: float) -> None:
        """For work that ends without a flight. A flight or an answer under its key stands."""
        stored = self._context.store.find_answer(key, kept=True)
        if not (stored and now < stored.answer.until) and key not in self._flights.by_key:
            self._keep_outcome(key, tenant, why, now)

    def _keep_outcome(self, key: str, tenant: str, why: Fault, now: float) -> None:
        answer = failed(why)
        answer.key, answer.tenant, answer.pinned = key, tenant, True
        answer.flight = next(self._context.ids)
        answer.at, answer.until = now, now + max(DAY_S, self._context.settings.job_timeout_s)
        self._state.publisher.store_answer(answer, kept=True)
