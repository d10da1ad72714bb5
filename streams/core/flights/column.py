"""What the inputs of one column have come to, and the reply and audit record that say so."""

from __future__ import annotations

from msgspec.structs import replace

from ....schemas.events import wire
from ....schemas.events.columns import Cell, ColumnReply, Source, write_column_reply
from ....schemas.planning.inputs import input_planner
from ....schemas.planning.plan import Inputs, Plan
from ....schemas.stored.answer import Answer
from ....schemas.stored.audit import Attempt, AuditRecord, ColumnAudit
from .call import FlightCall

_LETTERS = {way: letter for letter, way in ColumnAudit.WAYS.items()}
_NO_HASH = "00" * 32


class Column:
    """Each input is `awaited`, in `calls`, or else has its answer."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        count = len(inputs.fingerprints)
        self.inputs, self.plan_of = inputs, input_planner(plan, inputs)
        self._plan = plan
        # By index, with another's call if it waits for that.
        self.awaited: dict[int, FlightCall | None] = dict.fromkeys(range(count))
        self.calls: dict[FlightCall, int] = {}
        self.unstored: dict[FlightCall, int] = {}  # Answered, and soon to be in a block.
        self.answers: list[Answer | None] = [None] * count
        self.served = [""] * count
        self.failed: dict[int, AuditRecord] = {}
        self.asking = False  # Calls are being submitted, and one may end at once.
        self.woken = False  # A call that it followed has ended since it last looked.
        self._attempts: dict[str, Attempt] = {}

    @property
    def running(self) -> bool:
        return any(call.running is not None for call in self.calls)

    def count_attempts(self, call: FlightCall) -> None:
        """Add an input's part of each call to that of the others."""
        for attempt in call.attempts:
            if known := self._attempts.get(attempt.id):
                known.first |= attempt.first
                known.tokens_in += attempt.tokens_in
                known.usd += attempt.usd
            else:
                self._attempts[attempt.id] = replace(attempt)

    def reply(self, request_id: str, *, flight: str) -> bytes:
        """Once every input has its answer."""
        cells: list[Cell] = []
        sources: dict[tuple[str, str, str, str], int] = {}
        failures: dict[int, bytes] = {}
        for index, (answer, served) in enumerate(zip(self.answers, self.served, strict=True)):
            assert answer is not None
            packed = answer.body
            if answer.error:
                packed, failures[index] = b"", wire.encode(answer.reply(served, "", None))
            about = answer.attempt, answer.route, answer.reported_model, answer.provider_request_id
            source = sources.setdefault(about, len(sources))
            cells.append(Cell(served, packed, answer.tokens_in, answer.usd, answer.at, source))
        reply = ColumnReply(
            v=1,
            id=request_id,
            flight=flight,
            fingerprint=self.inputs.fingerprints[0],
            cells=cells,
            sources=[Source(*each) for each in sources],
            failures=failures,
        )
        return write_column_reply(reply)

    def describe(self, record: AuditRecord) -> None:
        """Add the inputs to the record of the column's flight."""
        options = self._plan.resolved.options.column
        assert options is not None
        record.kind, record.attempts = "column", list(self._attempts.values())
        record.http_status, record.token_estimate = 200, 0
        record.action = "cached" if self._plan.ttl_s else "answered"
        vectors = [each if each and not each.error else None for each in self.answers]
        ways = [
            _LETTERS[way] if each else "-" for each, way in zip(vectors, self.served, strict=True)
        ]
        numbers = {name: number for number, name in enumerate(self._attempts)}
        hashes = [each.digest if each else _NO_HASH for each in vectors]
        usd = [each.usd if each else 0 for each in vectors]
        record.column = ColumnAudit(
            places=options.places,
            of=options.of,
            served="".join(ways),
            fingerprints=bytes.fromhex("".join(self.inputs.fingerprints)),
            answer_hashes=bytes.fromhex("".join(hashes)),
            flights=[each.flight if each else "" for each in vectors],
            tokens=[each.tokens_in if each else 0 for each in vectors],
            usd=usd if any(usd) else [],
            attempts=[
                numbers.get(each.attempt, -1) if each and way == "c" else -1
                for each, way in zip(vectors, ways, strict=True)
            ],
            failed=list(self.failed.values()),
        )
