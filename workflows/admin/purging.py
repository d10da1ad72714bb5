"""Forgetting stored answers and vectors."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ...schemas.planning.references import SharedAccounts
from ...schemas.settings.environment import SetupError
from ...schemas.settings.fields import DAY_S
from ...schemas.settings.models import Settings
from ...schemas.stored.control import Purge
from ..disk.erasing import erase_history
from ..disk.finished import Finished
from ..disk.usage import Held, Kind, measure
from ..text import counted, utc_time
from .announcing import announcing

# The rest only grows meanwhile. The broker's own log does so by most of a megabyte at each start.
_FREED: tuple[Kind, ...] = ("prompts", "answers", "stored", "index")


class Purged(msgspec.Struct, kw_only=True):
    tenant: str | None
    model: str | None
    at: float
    history: bool
    freed_bytes: int
    held: Held
    remains: list[str]  # A sentence for each kind of thing that is still stored.


async def purge(
    settings: Settings,
    data_dir: Path,
    *,
    tenant: str | None,
    model: str | None,
    history: bool = False,
) -> Purged:
    """Purge one tenant's or model's answers. None stands for all of them.

    On return Kafka has the purge, and each worker applies it when it reads it. `history` also
    deletes everyone's finished prompts and answers. Raises SetupError.
    """
    if history and (tenant or model):
        raise SetupError("Tenants and models share their topics, so --history is for all of them.")
    before, finished = measure(settings, data_dir), None
    async with announcing(settings, data_dir) as control:
        control.check_tenant(tenant)
        policy = control.policy
        pinned = model and policy.aliases.get(model, model)
        message = Purge(at=time.time(), tenant=tenant, model=pinned)
        await control.announce(message)
        if history:
            any_tenant = next(iter(policy.tenants))
            finished = await erase_history(
                control.connection, control.outbox, tenant=any_tenant, data_dir=data_dir
            )
    held = measure(settings, data_dir)
    remains = list(_what_remains(settings, finished, held, everything=not (tenant or model)))
    if SharedAccounts(policy).tracked:
        remains.append("Who made each id that a provider has given out, in the topic `owners`.")
    return Purged(
        tenant=tenant,
        model=pinned,
        at=message.at,
        history=history,
        freed_bytes=max(0, sum(before.bytes[kind] - held.bytes[kind] for kind in _FREED)),
        held=held,
        remains=remains,
    )


def _what_remains(
    settings: Settings, finished: Finished | None, held: Held, *, everything: bool
) -> Iterator[str]:
    def days(seconds: float) -> str:
        return counted(math.ceil(seconds / DAY_S), "day")

    promises = "Answers to jobs, idempotency keys and state-changing requests, and events' marks"
    if finished is None:
        if not everything:
            yield "Other tenants' or models' answers and vectors, which are still reused."
        yield (
            f"Every prompt and answer, in Kafka for up to {days(settings.retention_s)}, and "
            f"vectors for up to {days(settings.vectors_retention_s)}. "
            "`carpool purge --history` deletes them."
        )
        yield f"{promises}, which a retry still gets."
    else:
        if finished.unfinished_since < math.inf:
            since = utc_time(finished.unfinished_since)
            yield f"Unfinished work, and the prompts and answers from {since} on, when it began."
        if finished.promised_until:
            yield (
                f"{promises}, with the vectors and long-lived answers that were stored after them. "
                f"A retry depends on them until {utc_time(finished.promised_until)} or later."
            )
        if held.cluster:
            yield "The brokers' files, which nobody can read, until Kafka deletes them."
        elif finished.promised_until or finished.unfinished_since < math.inf:
            yield (
                "On disk, though Kafka no longer serves them, deleted records that share a file "
                "with those above. Purge again once those have ended."
            )
    yield (
        f"Dead letters, which hold failed prompts, for up to {days(settings.retention_s)}. "
        "`carpool dlq list` shows them."
    )
    audit_s = settings.kafka.audit_retention_days * DAY_S
    yield f"The audit, which holds no prompt or answer, for up to {days(audit_s)}."
    yield "The outputs and OUT.work folders of `embed`, `map` and `batch`, and any recordings."
