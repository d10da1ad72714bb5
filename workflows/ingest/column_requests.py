"""Asking for a file's vectors in columns.

The workers keep these vectors, so a column may be sent again, and an interrupted run need not
look for its replies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...client.caller import Caller, new_id
from ...client.columns import OutgoingColumn, columns_of
from ...schemas.planning.inputs import together
from ...schemas.planning.plan import Plan, Work

Request = tuple[str, Plan]  # With its key in the work folder.


class SentColumn(NamedTuple):
    column: OutgoingColumn
    keys: list[str]


class ColumnRequests:
    def __init__(self, caller: Caller, name: str) -> None:
        self._caller, self._name = caller, name
        self.sent: dict[str, SentColumn] = {}  # By id, until they are answered.

    def kind_of(self, request: Request) -> object:
        """Equal for requests that may travel together. None for one that must go alone."""
        plan = request[1]
        if plan.work is Work.ONE_INPUT and plan.kept and self._caller.takes_columns(plan):
            return plan.resolved.raw, plan.asked_model, plan.batch_key
        return None

    def send(self, requests: Sequence[Request]) -> None:
        """They must be of one kind."""
        keys, plans = zip(*requests, strict=True)
        inputs, partitions = together(plans), self._caller.planner.policy.partitions
        every = range(len(plans))
        for column in columns_of(plans[0], inputs, every, partitions=partitions, one_request=False):
            self.sent[name := new_id()] = SentColumn(column, [keys[n] for n in column.indexes])
            self._caller.write_column(column, caller=self._name, request_id=name)

    def send_again(self) -> None:
        for name, (column, _) in self.sent.items():
            self._caller.write_column(column, caller=self._name, request_id=name)
