"""What the replies of its children do to a ticket's flight."""

from __future__ import annotations

from ....schemas.errors import Fault
from ....schemas.events.wire import WireReply
from ....schemas.stored.answer import failed, from_reply
from .children import RESEND_AFTER_S
from .flight import FlightTable


class Tickets:
    """The `Parent` of the children of a table's tickets."""

    def __init__(self, table: FlightTable) -> None:
        self._table, self._by_key = table, table.by_key

    def _reason_to_stop(self, ticket: str) -> Fault | None:
        flight = self._by_key[ticket]
        is_keyed = flight.plan.resolved.ticket
        return (
            flight.children.reason_to_stop(flight.sent_at) if flight.children and is_keyed else None
        )

    def retry_after_s(self, ticket: str, code: str) -> float | None:
        if self._reason_to_stop(ticket):
            return None
        if code == "expired" and not self._by_key[ticket].plan.resolved.options.job:
            return 0  # A retry may have joined since. Waiters expire by their own timers.
        # Only a former owner can have cancelled a child, and it did not live to end the ticket.
        return RESEND_AFTER_S if code in ("lost", "cancelled") else None

    def deadline_of(self, ticket: str, now: float) -> float | None:
        return max((each.deadline for each in self._by_key[ticket].members), default=None)

    def charge_ticket(self, ticket: str, size: int) -> None:
        self._table.charge(self._by_key[ticket], size)

    def on_child_part(self, ticket: str, attempt: str, data: bytes) -> None:
        if (flight := self._by_key[ticket]).plan.stream:
            self._table.stream(flight, attempt, data, text=None)

    def on_child_result(self, ticket: str, result: WireReply, at: float, now: float) -> None:
        flight, answer = self._by_key[ticket], from_reply(result)
        if answer.error and answer.error.code == "lost" and (why := self._reason_to_stop(ticket)):
            answer = failed(why)  # That is why it is not sent again.
        if flight.children and flight.children.gathered:
            answer.form, answer.body = "json", flight.children.gathered
        self._table.finish(flight, answer, now, result.served or "called")
