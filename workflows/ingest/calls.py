"""Counting a run's provider calls. Only the audit has those that were refused or tried again."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from aiokafka.errors import KafkaError

from ...schemas.settings.environment import SetupError
from ...schemas.stored.audit import AuditRecord, read_audit
from ...transport.connection import Connection
from ...transport.reader import Reader

# Workers write their audit at each checkpoint, a moment after the replies.
_PATIENCE_S = 5
_POLL_S = 0.05


async def count_calls(connection: Connection, *, caller: str, since: float, inputs: int) -> int:
    """The calls for a caller's last `inputs` inputs. Too few if the audit cannot be read."""
    topic, name, calls = connection.topics.audit, caller.encode(), set[str]()
    with suppress(SetupError, KafkaError, TimeoutError):
        async with asyncio.timeout(_PATIENCE_S), Reader(connection) as reader:
            numbers = await reader.partitions(topic)
            starts = await reader.offsets_at(topic, dict.fromkeys(numbers, since))
            while True:
                ends = await reader.ends(topic, numbers)
                async for run in reader.scan(topic, starts, ends):
                    for value in (each.value for each in run if each.value and name in each.value):
                        inputs -= _add_calls(read_audit(value), caller, calls)
                if inputs <= 0:
                    break
                starts = ends
                await asyncio.sleep(_POLL_S)
    return len(calls)


def _add_calls(record: AuditRecord, caller: str, calls: set[str]) -> int:
    """Returns how many of the caller's inputs the record accounts for."""
    own, column = [each for each in record.requests if each.caller == caller], record.column
    if any(each.result not in ("joined", "cached") for each in own):
        for each in (record, *(column.failed if column else ())):
            calls.update(attempt.id for attempt in each.attempts)
            calls.update(f"{attempt.id} again" for attempt in each.attempts if attempt.resent)
    return len(own) * (len(column.served) if column else 1)
