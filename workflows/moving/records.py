"""Carrying what has no home of its own: spend, owners of ids, the audit and dead letters."""

from __future__ import annotations

from collections import Counter
from typing import Any

import msgspec

from ...schemas.bodies.lenient import UNREADABLE
from ...schemas.stored.control import (
    Arrival,
    Departure,
    Ledger,
    Published,
    Redriven,
    Replaced,
    Report,
    read_message,
)
from ..admin.letters import entry_in
from .copying import Copier, Origin, Side

# These speak of the old topics' workers and offsets.
_LEFT_BEHIND = (Report, Published, Replaced, Redriven, Departure, Arrival)


async def carry_control(old: Side, new: Side, counts: Counter[str]) -> None:
    """Spend, purges, cancels, names of keys, and what was learnt of providers."""
    accounts: set[str] = set()
    for key, value in (await _latest(old, old.connection.topics.control)).items():
        try:
            message = read_message(value)
        except msgspec.DecodeError:
            message = None  # A newer release's, which may need it.
        if not isinstance(message, _LEFT_BEHIND):
            new.outbox.send(new.connection.topics.control, 0, key, value)
        if isinstance(message, Ledger):
            accounts.update(message.totals)
    counts["accounts"] = len(accounts)


async def _latest(old: Side, topic: str) -> dict[bytes | None, bytes]:
    values = {record.key: record.value async for record in old.everything(topic)}
    return {key: value for key, value in values.items() if value}


async def carry_owners(old: Side, new: Side, counts: Counter[str]) -> None:
    copier = await Copier.open(new, new.connection.topics.owners)
    async for record in old.everything(old.connection.topics.owners):
        origin = Origin("owners", 0, record.offset)
        await copier.copy(origin, partition=0, key=record.key, value=record.value)
        counts["owners"] += bool(record.value)


async def carry_audit(old: Side, new: Side, counts: Counter[str]) -> None:
    copier = await Copier.open(new, new.connection.topics.audit)
    async for record in old.everything(old.connection.topics.audit):
        await copier.copy(
            Origin("audit", record.partition, record.offset),
            partition=record.partition % new.connection.settings.partitions,
            key=record.key,
            value=_without_offsets(record.value),
            timestamp_ms=record.timestamp,
        )
        counts["audit"] += 1


async def carry_letters(old: Side, new: Side, counts: Counter[str]) -> None:
    """A letter is named by its offset, so those that were sent again are left behind."""
    copier = await Copier.open(new, new.connection.topics.dead_letters)
    async for record in old.everything(old.connection.topics.dead_letters):
        entry = entry_in(record, old.cluster)
        if not (entry and entry.redriven_at):
            await copier.copy(
                Origin("letters", record.partition, record.offset),
                partition=0,
                key=record.key,
                value=_without_offsets(record.value),
                timestamp_ms=record.timestamp,
            )
            counts["letters"] += 1


def _without_offsets(value: bytes | None) -> bytes | None:
    """In the new `requests`, the places that it names would hold other callers' prompts."""
    try:
        fields = msgspec.json.decode(value or b"", type=dict[str, Any])
    except UNREADABLE:
        return value
    column: dict[str, Any] = fields.get("column") or {}
    for record in (fields, *column.get("failed", ())):
        record.pop("partition", None)
        for name in ("requests", "left", "waiters"):
            for outcome in record.get(name, ()):
                outcome[3:4] = [-1]  # `Outcome.offset`.
    return msgspec.json.encode(fields)
