"""A column's one audit record, read as a record for each of its inputs."""

from __future__ import annotations

from msgspec.structs import replace

from ..planning.embeddings import id_in_column
from .audit import AuditRecord, ColumnAudit
from .blocks import KEY_BYTES


def expanded(record: AuditRecord) -> list[AuditRecord]:
    """Their attempts add up to the column's."""
    column = record.column
    if column is None:
        return [record]
    blank = replace(record, column=None, requests=[], attempts=[], left=[], joined=0, fan_out=0)
    by_id = {attempt.id: attempt for attempt in record.attempts}
    answering = {column.attempts[n] for n, way in enumerate(column.served) if way == "c"}
    # Which inputs were in the calls that failed is not kept, so the first of them stands for all.
    fruitless = [each for n, each in enumerate(record.attempts) if n not in answering]
    fingerprints = column.fingerprints.hex(" ", KEY_BYTES).split()
    hashes = column.answer_hashes.hex(" ", KEY_BYTES).split()
    count = column.of or len(column.served)
    records: list[AuditRecord] = []
    for index, way in enumerate(column.served):
        if way not in ColumnAudit.WAYS:
            continue
        result = ColumnAudit.WAYS[way]
        own = replace(
            blank,
            kind="hits",
            action="",
            took_s=0,
            requests=[
                replace(each, id=id_in_column(each.id, column.places, count, index), result=result)
                for each in record.requests
            ],
            fingerprint=fingerprints[index],
            answer_hash=hashes[index],
            flight=column.flights[index],
            tokens_in=column.tokens[index],
            usd=column.usd[index] if column.usd else 0,
        )
        if 0 <= column.attempts[index] < len(record.attempts):
            attempt = record.attempts[column.attempts[index]]
            is_first = by_id.pop(attempt.id, None) is not None and attempt.first
            own_part = replace(attempt, first=is_first, tokens_in=own.tokens_in, usd=own.usd)
            own.kind, own.action, own.took_s = "flight", record.action, record.took_s
            own.attempts, own.retries, fruitless = [*fruitless, own_part], len(fruitless), []
            own.route, own.model = attempt.route, attempt.model
            own.joined, own.fan_out = 1, len(own.requests)
        records.append(own)
    if fruitless:
        records.append(replace(blank, kind="flight", action="abandoned", attempts=fruitless))
    # Their caller heard of them all at the column's end, and named the first of its inputs.
    return records + [replace(each, at=record.at) for each in column.failed]
